"""The fixed limits on what one caller can make the server hold. docs/operations.md lists them."""

MIB = 1 << 20

MAX_APPEND_BYTES = 15 * MIB
# The largest append, as base64, and a little more.
MAX_EVENT_BYTES = 21 * MIB
# Past this the socket is closed from the frame's header, before the message is read.
MAX_MESSAGE_BYTES = 32 * MIB
# Reading this far ahead of the session lets a client's pings be answered while its audio waits.
MAX_READ_AHEAD_BYTES = 24 * MIB
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 100_000

MAX_TEXT_CHARS = 256_000
MAX_NAME_CHARS = 256
MAX_TOOLS = 512
MAX_IMAGE_CHARS = 4_000_000
MAX_FRAMES_PER_APPEND = 2
MAX_ITEM_AUDIO_S = 120
MAX_SETTINGS_BYTES = 6 * MIB

MAX_HISTORY_ITEMS = 1000
MAX_HISTORY_CHARS = 8_000_000
MAX_TURNS_AWAITING_TEXT = 4
MAX_HELD_ASSENTS = 64
MAX_OUT_OF_BAND_REPLIES = 4
MAX_ACKNOWLEDGEABLE_REPLIES = 256
MAX_IDLE_AUDIO_S = 5

MAX_UPLOAD_BYTES = 200 * MIB
MAX_UPLOAD_S = 2 * 3600

MAX_CLIENT_SECRET_CHARS = 60_000
MAX_HEADER_BYTES = 128 * 1024
