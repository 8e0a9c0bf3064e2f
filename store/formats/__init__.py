"""Other tools' feature files. Each format's module has `read` and `write`."""

from typing import Literal, get_args

Format = Literal["bottom-up", "lxmert", "npz", "hdf5"]
FORMATS = get_args(Format)
ImportFormat = Literal[Format, "oscar"]  # the last is only read
IMPORT_FORMATS = get_args(ImportFormat)
