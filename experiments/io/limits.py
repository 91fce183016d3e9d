"""The most that hardneg takes, set well above what is known to be needed. docs/limits.md lists them."""

TABLE_BYTES = 8 << 30  # once unzipped
ROWS = 100_000_000
COLUMNS = 20_000
SETTINGS_BYTES = 1 << 20  # of a recipe or a sweep
SETTINGS_VALUES = 100_000  # once aliases are spelled out
EPOCHS = 100_000
BATCH = 65_536
PICTURE_SIDE = 8192  # as the encoder sees it
CLOUD_BYTES = 1 << 30
WIDTH = 65_536  # of a vector in a file
