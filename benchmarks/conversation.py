"""The stage of benchmarks.gpu that times a long conversation: after a side request, and after a restart."""

import random
import time

TOKENS, STEP_TOKENS, SIDE_TOKENS = 25_000, 8, 300


def measure(box, rung, targets, tokens=TOKENS):
    """The times are a client's. No flag sets the prompt cache."""
    profile = box.home / "profiles/p.toml"
    profile.write_text("keep_conversations = true\n" + profile.read_text())
    (row,) = box.probe(rung, "--tokens", "4")
    print(f"probed: reuse {row['reuse']}, load {row['load_s']} s", flush=True)
    chance, prompt = random.Random(0), []

    def step(client, count):
        prompt.extend(chance.choices(range(300, 1000), k=count))
        started = time.monotonic()
        read = client.complete(prompt, 1, cache_prompt=True).sample("step", 0).prompt_tokens
        print(f"    {read:,} tokens read in {(seconds := time.monotonic() - started):.2f} s", flush=True)
        return seconds

    words = (rung, "--port", box.port)
    print(*box.run("serve", *words, "--dry-run", "--json").json["argv"][3:])
    with box.serving(*words) as (_, client):
        box.run("wait")
        cold_s = step(client, tokens)
        client.complete(chance.choices(range(300, 1000), k=SIDE_TOKENS), 1, cache_prompt=True)
        targets.at_most("the step after a side request, over a cold read", step(client, STEP_TOKENS) / cold_s, 0.1)
        started = time.monotonic()
        print(box.run("stop").text, f"Stopped in {time.monotonic() - started:.1f} s.")
    with box.serving(*words) as (_, client):
        # All of `wait` counts: its start, its first token, the rest of the file's check, and the restore.
        started = time.monotonic()
        print(box.run("wait").text, f"wait took {(wait_s := time.monotonic() - started):.2f} s.")
        targets.at_most(
            "restoring and the next step, over a cold read", (wait_s + step(client, STEP_TOKENS)) / cold_s, 0.25
        )
