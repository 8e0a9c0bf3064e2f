"""Other tools' feature files. Each format's module has `write`, and `read` if it can be imported."""

from typing import Literal, get_args

Format = Literal["bottom-up", "lxmert", "npz", "hdf5"]
FORMATS = get_args(Format)
ImportFormat = Literal[Format, "oscar"]  # the last is only read
IMPORT_FORMATS = get_args(ImportFormat)
TableFormat = Literal["parquet", "npy"]  # for any group, and only written
TABLE_FORMATS = get_args(TableFormat)
ExportFormat = Literal[Format, TableFormat]
EXPORT_FORMATS = get_args(ExportFormat)
