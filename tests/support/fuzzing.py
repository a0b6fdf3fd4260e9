"""Seeded damage to JSON, and to what a server replies."""

import itertools
import json
import os
import random

from servable_lora import audit, deploy
from tests.support import servers

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "25"))
ODD = [None, True, 0, -1, 2**70, 1e308, "", "\0", "\ud800", "../x", "(", [], [None], [[]], {}, {"": None}, {"a": -1}]


def with_odd_value(draw, value):
    if isinstance(value, dict) and value and draw.random() < 0.9:
        key = draw.choice(sorted(value))
        return value | {key: with_odd_value(draw, value[key])}
    if isinstance(value, list) and value and draw.random() < 0.7:
        place = draw.randrange(len(value))
        return [*value[:place], with_odd_value(draw, value[place]), *value[place + 1 :]]
    return draw.choice(ODD)


def assert_damaged_replies_give_a_verdict(engine, adapters, folder, keep=None):
    """Each round damages one route's replies, from some point on. `keep` can cut a long reply to what is read."""
    with servers.relaying(engine) as relay:
        assert deploy(adapters[0].path, to=relay.url, copy_to=folder).verdict == "servable"
        routes = sorted({route for route, _ in relay.seen})
        verdicts = set()
        for number in range(ROUNDS // 3):
            draw = random.Random(number)
            seen = itertools.count()
            route = routes[number % len(routes)]
            first = draw.choice([0, 0, 1, 3])

            def edit(at, text, route=route, first=first, seen=seen, number=number):
                if at != route or next(seen) < first:
                    return text
                if not text.startswith("{"):
                    return text[: len(text) // 2] + "\0 NaN {"
                value = keep(at, json.loads(text)) if keep else json.loads(text)
                return json.dumps(with_odd_value(random.Random(number), value))

            before = engine.state()["pirate"]
            relay.edit = edit
            reports = [
                audit(relay.url, timeout=20),
                deploy(adapters[number % 2].path, to=relay.url, copy_to=folder, timeout=20),
            ]
            verdicts |= {json.loads(json.dumps(report.to_dict()))["verdict"] for report in reports}
            row = reports[1].adapters[0]
            assert (
                row.verdict == "servable" or (row.server and row.server.changed) or engine.state()["pirate"] == before
            )
    assert "inconclusive" in verdicts
