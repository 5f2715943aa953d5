"""Run one side: python -m benchmarks.sides MODULE.FUNCTION ARGUMENTS_AS_JSON RESULT_FILE"""

import importlib
import json
import sys
from pathlib import Path

side, arguments, out = sys.argv[1:]
module, _, function = side.partition(".")
result = getattr(importlib.import_module(f"{__package__}.{module}"), function)(**json.loads(arguments))
Path(out).write_text(json.dumps(result))
