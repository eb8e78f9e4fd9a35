"""The loop detector's recall and false flags, beside other agents' rules, and its speed.

python -m benchmarks.loops
"""

import timeit

from benchmarks.loops import held_out, tuning
from benchmarks.loops.rivals import RIVALS
from benchmarks.loops.scenario import Scenario, history
from server.loops import find_loop


def report(title, scenarios):
    cases = [(scenario, history(scenario, n)) for scenario in scenarios for n in scenario.lengths]
    loops = sum(scenario.is_loop for scenario, _ in cases)
    print(f"{title}: {len(cases)} histories of {len(scenarios)} kinds, {loops} of them loops")
    for name, rule in {"Reins": find_loop, **RIVALS}.items():
        wrong = [
            scenario for scenario, messages in cases if bool(rule(messages)) != scenario.is_loop
        ]
        missed = sum(scenario.is_loop for scenario in wrong)
        recall, false = 1 - missed / loops, (len(wrong) - missed) / (len(cases) - loops)
        print(f"  {name:11} recall {recall:6.1%}  false flags {false:6.1%}")
        if rule is find_loop and wrong:
            print("    wrong on:", "; ".join(dict.fromkeys(scenario.name for scenario in wrong)))


def milliseconds(length):
    """The slow case: every call is the same, and every 2 kB result differs only in its noise."""
    slow = Scenario(
        "", True, "", lambda i: ("job", {}, f"pending at {tuning.stamp(i % 60)}\n{tuning.FILE}"), ()
    )
    messages = history(slow, length)
    return min(timeit.repeat(lambda: find_loop(messages), number=1, repeat=20)) * 1000


report("tuning", tuning.SCENARIOS)
report("held out", held_out.SCENARIOS)
report("together", tuning.SCENARIOS + held_out.SCENARIOS)
print(*(f"{length} turns: {milliseconds(length):.2f} ms" for length in (20, 200, 2000)), sep=", ")
