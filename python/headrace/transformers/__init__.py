"""The Hugging Face Trainer, with checkpoints that are written while it trains."""

import accelerate
import transformers

from headrace._base._version_check import check_release

# The checks come first, since an older release may lack what the other modules import.
check_release(transformers)
check_release(accelerate)

from headrace.transformers._attach import Trainer, attach  # noqa: E402

__all__ = ["Trainer", "attach"]
