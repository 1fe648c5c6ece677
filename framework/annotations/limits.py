"""The size limits on a dataset's files. docs/data.md lists them."""

JSON_BYTES = 32 << 30  # Objects365's training file has under 6 GiB
JSON_DEPTH = 500
TABLE_BYTES = 4 << 30  # also a list of images
LABEL_FILE_BYTES = 64 << 20  # one image's XML or label file, and a list of names
PIXELS = 1 << 30  # DOTA's largest aerial image has 0.8 billion
BANDS = 1024  # hyperspectral sensors have a few hundred
VALUES = 4 * PIXELS  # in all the bands of one image
PACKED_IMAGE_BYTES = 2 << 30  # one image in a shard
SHARD_RECORDS = 50_000_000  # in one shard
FOLDER_DEPTH = 32
CLASS_ID = 1_000_000
