from trust_jax.data.inputs import Fingerprint
from trust_jax.runs.folder import RunFolder
from trust_jax.runs.manifest import DetectManifest
from trust_jax.runs.outputs import OUTPUTS, Frame, Unadapted


def write_run(path, steps, committed=None, **described):
    """Writes (time, detections, `Unadapted` or just its scores) for each frame."""
    run = DetectManifest(**described)
    folder = RunFolder(path, DetectManifest, Fingerprint([]), ())
    with folder.writing(run, keep=False):
        outputs = [output(folder, run, iter(())) for output in OUTPUTS if not output.needs_images]
        for number, (time, found, own) in enumerate(steps):
            own = own if isinstance(own, Unadapted) else Unadapted.unknown(own)
            for output in outputs:
                output.write(Frame.of(number, time, found, own, run.thresholds))
        for output in outputs:
            output.commit()
            output.close()
        folder.note(len(steps) if committed is None else committed)
        for output in outputs:
            output.finish(DetectManifest.read(path))
