"""Reading the result of a comparison."""

from servable_lora import compare


def row_of(adapter, other, **options):
    (row,) = compare(getattr(adapter, "path", adapter), other, **options).adapters
    return row


def results(row):
    return {stage.name: stage.result for stage in row.stages}


def differing(row):
    return [stage.name for stage in row.stages if stage.result == "differs"]


def stage(row, name):
    return next(stage for stage in row.stages if stage.name == name)


def assert_same(row, not_compared=()):
    assert row.verdict == "servable", row.findings
    assert [name for name, result in results(row).items() if result != "same"] == list(not_compared), row.stages
    assert 0.9 <= row.kept <= 1.1


def assert_differs(row, *names):
    assert differing(row) == list(names), row.stages
    assert row.verdict == "unservable"
    assert row.findings[0].message == stage(row, names[0]).detail
    assert row.findings[0].remedy
