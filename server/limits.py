"""What one request may ask. docs/operations.md states the same figures."""

HEAD_BYTES = 64 << 10
HEAD_SECONDS = 30
BODY_BYTES = 16 << 20
BODY_SECONDS = 60
HELD_BODY_BYTES = 512 << 20  # of all requests that wait to be prepared
SMALL_BYTES = 64 << 10  # Such a body or grammar is taken however much is held.
PREPARATION_SECONDS = 60
UNBROKEN_CHARACTERS = 500_000
JSON_DEPTH = 64
JSON_VALUES = 500_000
JSON_OBJECTS = 100_000
INTEGER_DIGITS = 1000  # Reading one takes quadratic time.
METADATA = 1024  # pairs, and characters of a key or a value
MESSAGES = 10_000
TOOLS = 512
TOOL_NAME = 128
SCHEMA_BYTES = 2 << 20  # all of a request's schemas together
CHOICES = 128  # n, times the prompts of a completion
GRAMMAR_BYTES = 4 << 20  # times the choices, since each has a copy
HELD_GRAMMAR_BYTES = 64 << 20  # of all open sequences
STOPS = 64
STOP_LENGTH = 1024
LOGIT_BIASES = 1024
TOP_LOGPROBS = 20
ADJUSTMENTS = 1000  # that a reply lists
# A client that stops reading
SEND_SECONDS = 30
UNSENT_UPDATES = 2048  # for each choice
STORED_RESPONSE_BYTES = 256 << 20
