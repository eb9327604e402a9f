from .data.recording import Recording as Recording
from .data.recording import load_recording as load_recording
from .data.video import read_video as read_video
from .detection.chain import chain as chain
from .detection.frames import pad_detections as pad_detections
from .detection.layer import Layer as Layer
from .detection.methods import make_adapter as make_adapter
from .detection.offline.window import smooth as smooth
from .errors import InputError as InputError
from .models.detector import load_detector as load_detector
from .models.segmenter import load_segmenter as load_segmenter
from .pipeline.interchange import from_supervision as from_supervision
from .pipeline.interchange import to_supervision as to_supervision
from .pipeline.replay import run as run
from .pipeline.state import load_state as load_state
from .pipeline.state import save_state as save_state
from .segmentation.methods import make_segmentation_adapter as make_segmentation_adapter
from .types import MODERATE as MODERATE
from .types import SATURATING as SATURATING
from .types import Adapter as Adapter
from .types import Detections as Detections
from .types import DetectorSpec as DetectorSpec
from .types import FrameOutputs as FrameOutputs
from .types import ScoreScale as ScoreScale

__version__: str
