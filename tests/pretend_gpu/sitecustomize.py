"""With this folder on PYTHONPATH, each Python process believes in a GPU whose memory is the host's.

Python imports this module at its start, so the ranks of a launch and the commands that a test starts believe it too.
The folder imports nothing of the product or of the tests, because ms-swift has a package of the product's name.
"""

import pretend_cuda
import pretend_tf32
import te_extension

pretend_tf32.install()  # First, since the next one's mode must be the outer one to see who calls.
pretend_cuda.install()
te_extension.install()
