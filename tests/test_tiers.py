"""The list of slow tests, which `make test` leaves out."""

from tests.tiny import ROOT


def test_every_line_names_a_test():
    """Or one that was renamed would change its tier unnoticed."""
    lines = (ROOT / "tests" / "slow.txt").read_text().splitlines()

    def exists(entry):
        name, _, test = entry.removeprefix("!").partition("[")[0].partition("::")
        file = ROOT / "tests" / name
        return file.is_file() and (not test or f"def {test}(" in file.read_text("utf-8"))

    assert [line for line in lines if line and line[0] != "#" and not exists(line)] == []
