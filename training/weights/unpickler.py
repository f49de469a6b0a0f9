"""The base class of the unpicklers that read published checkpoints."""

import pickle
import pickletools
from typing import IO, Any, override


class RestrictedUnpickler(pickle.Unpickler):
    """Reads one pickle from `file`, and rejects every class that a subclass does not allow."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 pickles store bytes as text.
        self._file = file

    @override
    def load(self) -> Any:
        """Validate the memo indices, then unpickle the file."""
        start = self._file.tell()
        try:
            # The unpickler sizes a table by the largest memo index, so one corrupt index could
            # make it fill gigabytes. A valid index is below the number of preceding opcodes.
            for opcode_count, (opcode, index, _) in enumerate(pickletools.genops(self._file)):
                if opcode.name.endswith("PUT") and index is not None and index > opcode_count:
                    raise pickle.UnpicklingError(f"it has the invalid memo index {index}")
        except ValueError as error:
            raise pickle.UnpicklingError(error) from None
        self._file.seek(start)
        return super().load()

    @override
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it calls {module}.{name}")
