import json
from pathlib import Path

METRIC = (
    "def samples(want, got):\n    assert want[0][0].shape == got[0][0].shape\n    return len(got)\n"
)


def test_compile_and_evaluate_take_a_metric(cli, project):
    Path("mine.py").write_text(METRIC)
    evaluate = ["evaluate", project.source, project.pte, "--data", project.samples, "--metric"]
    assert json.loads(cli(*evaluate, "mine.py:samples", "--json"))["metric"] == 12
    assert "defines no other" in cli(*evaluate, "mine.py:other", status=1)

    command = ["compile", project.source, "-t", "u55-128", "--calibration", project.samples]
    command += ["-o", "m.pte", "--plain-calibration"]
    printed = cli(*command, "--metric", "mine.py:samples", "--min-metric", "3")
    assert "3 (at least 3)" in printed and "plain calibration" in printed
    assert "give that too" in cli(*command, "--min-metric", "3", status=1)
    assert "flash_limit of 100 bytes" in cli(*command, "--flash-limit", "100", status=1)
