"""Test-time adaptation for vision models on drifting video.

Names load on first use, so replaying a recording imports neither flax nor transformers.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
