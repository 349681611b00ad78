# Source code: modules of the standard library that comes with Python.
version: 1
python_modules:
  - argparse
  - ast
  - asyncio.base_events
  - base64
  - calendar
  - dataclasses
  - fractions
  - functools
  - gzip
  - heapq
  - http.client
  - json.decoder
  - logging.handlers
  - pprint
  - queue
  - random
  - shutil
  - smtplib
  - statistics
  - tempfile
  - textwrap
  - threading
  - xml.etree.ElementTree
