// Generated from the JSDoc by .ci/check-js --write. Do not edit.
/** What a handler throws to refuse or put off a message, and what a failed message or request gives. */
/** Throw this in a handler to refuse a message. The sender gets its text and `data`. */
export class Reject extends Error {
	/** @param {string} [text] @param {{data?: any}} [options] */
	constructor(text?: string, { data }?: {
		data?: any;
	});
	data: any;
}
/** Throw this in a handler to run the message again in `after` seconds, still ahead of later ones. */
export class Retry extends Error {
	/** @param {number | {after?: number}} [after] */
	constructor(after?: number | {
		after?: number;
	});
	after: number;
}
/** The server got the message, and it failed there. `data` is what a Reject carried, or null. */
export class RemoteError extends Error {
	/** @param {string} text @param {any} [data] */
	constructor(text: string, data?: any);
	data: any;
}
/** A request failed. `status` is its HTTP status, or null if there was no answer. */
export class TransportError extends Error {
	/** @param {string} text @param {number | null} [status] */
	constructor(text: string, status?: number | null, retryAfter?: number);
	status: number | null;
	retryAfter: number;
}
/** The message was not confirmed within its ttl. */
export class Expired extends Error {
}
/** The client was closed before the work was done. */
export class Closed extends Error {
}
/** There is no room for the message. Nothing was queued. */
export class QueueFull extends Error {
}
/** A body is past the limit of size, ours or a proxy's. */
export class MessageTooLarge extends Error {
}
type Listener = (event: Event & {
	error?: any;
}) => unknown;
type Listening = Parameters<EventTarget["addEventListener"]>;
type Events = {
	addEventListener(type: string, listener: Listener | {
		handleEvent: Listener;
	} | null, options?: Listening[2]): void;
	removeEventListener: EventTarget["removeEventListener"];
	dispatchEvent: EventTarget["dispatchEvent"];
};
type Message = {
	id: string;
	event: string | null;
	body: any;
	date: string | null;
	attempt: number;
	headers: Record<string, string>;
};
type HeaderList = Record<string, string> | Headers;
type Handler = (message: Message) => any;
declare const Subscription_base: new () => Events;
declare class Subscription extends Subscription_base {
	/** @param {{topic: string, handled: string | null, close(): void,
	 *   emit: (type: string, error?: unknown) => void}} reader A Reader, whose name would put it in the public types. */
	constructor(reader: {
		topic: string;
		handled: string | null;
		close(): void;
		emit: (type: string, error?: unknown) => void;
	});
	get topic(): string;
	/** Just after what has been handled, for a later `since`. Null until a start has given one. */
	get position(): string | null;
	/** No handler starts, and no event fires, after this. */
	close(): void;
	#private;
}
type TopicMessage = {
	id: string;
	topic: string;
	key: string | null;
	position: string;
	ttl: number | null;
	event: string | null;
	body: any;
	date: string;
	headers: Record<string, string>;
};
type TopicHandler = (message: TopicMessage) => unknown;
declare const Client_base: new () => Events;
/** Fires `connected`, `disconnected`, `missed`, `login` and `error`. An event's `error` is its cause, if it has one. */
export class Client extends Client_base {
	/**
	 * @param {string | URL} url In a page, it may be relative.
	 * @param {object} [options]
	 * @param {HeaderList | (() => HeaderList | Promise<HeaderList>)} [options.headers] For every request.
	 * @param {RequestInit["credentials"]} [options.credentials] As for `fetch`.
	 * @param {string} [options.clientId] An id whose place in the mailbox outlasts `close`.
	 * @param {boolean} [options.stream] False never asks for streamed responses.
	 * @param {boolean} [options.outbox] Unconfirmed messages outlive the tab, in `localStorage`. Only in a page.
	 */
	constructor(url: string | URL, options?: {
		headers?: HeaderList | (() => HeaderList | Promise<HeaderList>) | undefined;
		credentials?: RequestInit["credentials"];
		clientId?: string | undefined;
		stream?: boolean | undefined;
		outbox?: boolean | undefined;
	});
	/** What the server sees as `message.client_id`. In a page, it is settled when the client connects. */
	get id(): string;
	/** Whether the mailbox's latest request was answered or, in a client that only subscribes, its topics'. */
	get connected(): boolean;
	/**
	 * Sets the handler of one event or, with no event, of all the rest. Handlers run one at a time, and may be
	 * async. What a handler returns is the reply. `signal` removes the handler, and its messages then wait.
	 * @overload @param {string} event @param {Handler} handler @param {{signal?: AbortSignal}} [options]
	 * @returns {this}
	 */
	on(event: string, handler: Handler, options?: {
		signal?: AbortSignal;
	} | undefined): this;
	/** @overload @param {Handler} handler @param {{signal?: AbortSignal}} [options] @returns {this} */
	on(handler: Handler, options?: {
		signal?: AbortSignal;
	} | undefined): this;
	/**
	 * Follows a topic: from just after `since`, or else from the current message of every key and the latest `history`
	 * others. It needs no `connect`, and opens no mailbox. The handler gets one message at a time, and may be async.
	 * @param {string} topic @param {TopicHandler} handler
	 * @param {{since?: string | null, history?: number, signal?: AbortSignal}} [options] `signal` closes it.
	 */
	subscribe(topic: string, handler: TopicHandler, options?: {
		since?: string | null;
		history?: number;
		signal?: AbortSignal;
	}): Subscription;
	/** Starts to connect, and returns at once. The client reconnects by itself until it is closed. */
	connect(): void;
	/**
	 * Queues a message, and connects if need be. The promise gives the handler's reply, and need not be awaited.
	 * It rejects with RemoteError, Expired, Closed, QueueFull, MessageTooLarge, TransportError if a content filter
	 * refuses the message, or TypeError for a bad argument.
	 * @param {any} [body]
	 * @param {{event?: string | null, ttl?: number | null, headers?: Record<string, string>}} [options]
	 * @returns {Promise<any>}
	 */
	send(body?: any, { event, ttl, headers }?: {
		event?: string | null;
		ttl?: number | null;
		headers?: Record<string, string>;
	}): Promise<any>;
	/**
	 * Waits up to `timeout` for queued messages and the running handler, and then says goodbye. Messages that
	 * are still unconfirmed reject with Closed. It never rejects.
	 * @param {{timeout?: number}} [options]
	 */
	close({ timeout }?: {
		timeout?: number;
	}): Promise<void>;
	#private;
}
type Message$1 = Message;
type Handler$1 = Handler;
type Subscription$1 = Subscription;
type TopicMessage$1 = TopicMessage;
type HeaderList$1 = HeaderList;

export {
	Handler$1 as Handler,
	HeaderList$1 as HeaderList,
	Message$1 as Message,
	Subscription$1 as Subscription,
	TopicMessage$1 as TopicMessage,
};

export {};
