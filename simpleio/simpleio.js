/**
 * The simpleio client for browsers and Node. See docs/browser.rst, and docs/protocols.rst for the wire.
 *
 * This file lists the public names. The parts are in js/, and js/client.js shows how they fit. Times are seconds.
 *
 * The server joins the parts into one module, in server/http/javascript.py. So a top-level name is used by one part
 * only, imports have the form `import { a, b } from "./part.js";` with no `as` and no circle, and a part exports a
 * name by writing `export` before its declaration. It also drops comments and spaces, and renames variables and
 * private members. So every statement ends in a semicolon; `/` has spaces around it only when it divides; no string
 * spans lines or looks like a comment, and no `${}` has a brace or a template in it; and a lower-case global, such as
 * `document`, is only called or read from, is never passed whole, and gives its name to no variable.
 */

export { Client } from "./js/client.js";
export {
  Closed, Expired, MessageTooLarge, QueueFull, Reject, RemoteError, Retry, TransportError,
} from "./js/errors.js";

/**
 * @typedef {import("./js/messages.js").Message} Message
 * @typedef {import("./js/handling.js").Handler} Handler
 * @typedef {import("./js/subscription.js").Subscription} Subscription
 * @typedef {import("./js/subscription.js").TopicMessage} TopicMessage
 * @typedef {import("./js/transport.js").HeaderList} HeaderList
 */
