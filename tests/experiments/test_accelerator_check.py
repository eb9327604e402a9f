from experiments import benchmark_detectors, timing
from experiments.accelerators import check
from experiments.random_checkpoints import write_random_checkpoint


def test_the_check_passes_an_equal_detector_and_reports_each_dtype(tmp_path, monkeypatch):
    labels = dict(enumerate(benchmark_detectors.CLASSES))
    model = write_random_checkpoint(tmp_path, "small-detr", id2label=labels, decoder_layers=1)
    monkeypatch.setattr(timing, "in_fresh_process", lambda function, *given: function(*given))
    results = check.check(str(model), (96, 96), 1)
    assert not any(each.has_failed for each in results)
    lines = check.report(results, (96, 96)).splitlines()
    _, _, exact, rounded = ([x.strip() for x in row.split("|")] for row in lines if "|" in row)
    assert (exact[2], exact[6], exact[9]) == ("float32", "Yes", "20 of 20")
    assert (rounded[2], rounded[6]) == ("bfloat16", "No")
