"""What arguments may be."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TypeAlias

Text: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
"""A path, an argument or a variable."""

Argv: TypeAlias = Sequence[Text]
Env: TypeAlias = Mapping[str, Text]
Data: TypeAlias = bytes | bytearray | memoryview | str

Duration: TypeAlias = float | str | timedelta
"""Seconds, or text such as `"1h30m"`."""

Size: TypeAlias = int | str
"""Bytes, or text such as `"512MiB"`."""
