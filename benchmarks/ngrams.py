"""Whether `tune` chooses n-gram drafts where they pay, and whether they leave a trained model's text alone.

python -m benchmarks.ngrams MODEL.gguf
"""

import sys

from benchmarks.harness import Targets, scratch_box
from glmlaunch.probe.prompts import SOURCE
from tests.support.builds import NEW_SERVER

EDIT = f"```python\n{SOURCE}```\n\nRepeat this file exactly, with LATE_FEE_CENTS set to 40, and nothing else."


def main(model):
    targets = Targets()
    with scratch_box() as box:
        box.run("init", "p", "--binary", NEW_SERVER, "--model", model, "--", "--port", box.port)
        tuned = box.run("tune", "--ctx", 2048, "--kv", "f16", "--for", "agent", "--budget", "3m", "--json").json
        answers = {}
        for name in ("baseline", "fastest"):
            with box.serving(tuned[name]["target"]) as (_, client):
                answers[name] = client.complete(client.chat_tokens(EDIT), 300)
        plain, chosen = (answers[name].sample("edit", 0) for name in ("baseline", "fastest"))
    print(f"{tuned['fastest']['target']} after {tuned['loads']} loads, announced as {tuned['speedup']['value']:.2f} x")
    targets.at_least("drafted tokens that the pick kept in an edit", chosen.accepted, 1, "")
    targets.at_least("its decode in that edit, over the baseline's", chosen.decode_tps / plain.decode_tps, 1.03)
    pairs = zip(answers["baseline"].tokens, answers["fastest"].tokens, strict=True)
    targets.at_most("tokens that differ", sum(one != other for one, other in pairs), 0, "")
    targets.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
