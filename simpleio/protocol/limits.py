"""Default limits, each with its reason."""

MAX_MESSAGE = 1 << 20  # bytes of JSON in one body or reply
MAX_REQUEST = 8 << 20  # bytes in one request or response: room for a batch and the largest message
MAX_COUNT = 100_000  # messages or acks in one request: each takes far more memory than its two bytes
MAX_QUEUE = 100_000  # unconfirmed messages in a client's queue or a user's mailbox
MAX_QUEUE_BYTES = 64 << 20
BATCH = 990_000  # bytes of messages in one batch; with its envelope, under nginx's default of 1 MB
MAX_DEPTH = 100  # far enough below Python's recursion limit to decode from any stack
SAFE_RECURSION = 3000  # a recursion limit up to this stops the JSON libraries before a 1 MB stack is full
MAX_ID = 256  # characters in a client id, a message id, a user or a channel
MAX_EVENT = 256  # characters in an event's name
MAX_HEADERS = 64  # of one message
MAX_HEADER_NAME = 256  # characters
MAX_HEADERS_SIZE = 16 << 10  # bytes of JSON in one message's headers: twice what W3C baggage may take
MAX_ERROR = 4096  # characters of a Reject's text that travel
MAX_SEQUENCE = 1 << 53  # JavaScript and Lua count exactly up to here
WINDOW = 20_000  # messages that a client holds unacknowledged: a few batches, so that the line stays full
WINDOW_BYTES = 16 << 20
RECENT_IDS = 4096  # another implementation's ids that are remembered, to catch its repeats
RECENT_BYTES = 4 << 20  # of the replies remembered with them
OVERHEAD = 100  # bytes that the wire adds to a message, at most, besides its id, event and body
