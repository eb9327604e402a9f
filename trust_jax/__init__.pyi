from .data.recording.read import Recording as Recording
from .data.recording.read import load_recording as load_recording
from .data.video.read import read_video as read_video
from .detection.chain import chain as chain
from .detection.frames import pad_detections as pad_detections
from .detection.interchange import from_supervision as from_supervision
from .detection.interchange import to_supervision as to_supervision
from .detection.layer import Layer as Layer
from .detection.methods import make_adapter as make_adapter
from .detection.offline.window import smooth as smooth
from .detection.replay import run as run
from .errors import InputError as InputError
from .jobs.detect import detect as detect
from .jobs.tune import tune as tune
from .models.detector import load_detector as load_detector
from .models.segmenter import load_segmenter as load_segmenter
from .runs.state import load_state as load_state
from .runs.state import save_state as save_state
from .segmentation.methods import make_segmentation_adapter as make_segmentation_adapter
from .types import MODERATE as MODERATE
from .types import SATURATING as SATURATING
from .types import Adapter as Adapter
from .types import Detections as Detections
from .types import DetectorSpec as DetectorSpec
from .types import FrameOutputs as FrameOutputs
from .types import ScoreScale as ScoreScale

__version__: str
