import os
import sys

# Under `python -m`, a file in the working directory would come before the libraries.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():
    del sys.path[0]

from dopamine_memento.launchers.main import main

main()
