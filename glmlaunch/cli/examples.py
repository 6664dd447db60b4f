"""The examples in each command's help. A test parses every one."""

EXAMPLES = {
    "init": [
        "init glm --binary llama-server --model ~/models/glm.gguf -- --jinja",
        "init air --binary llama-server --model ORG/REPO:Q4_K_M",
    ],
    "import": ["import start.sh --dry-run", "import compose.yaml --binary llama-server", "import --pid 4242"],
    "demo": ["demo"],
    "plan": ["plan glm", "plan glm --ctx 32k,64k --kv q8_0"],
    "probe": ["probe glm 64k/92/q8_0 --quick", "probe glm --stale"],
    "tune": ["tune glm --ctx 64k --for agent --budget 1h"],
    "audit": ["audit glm 64k/92/q8_0+mtp"],
    "rungs": ["rungs glm"],
    "show": ["show glm 64k/92/q8_0+mtp"],
    "compare": ["compare glm 64k/92/q8_0+none 64k/92/q8_0+mtp"],
    "verify": ["verify glm --deep"],
    "serve": ["serve glm", "serve glm 64k/92/q8_0+mtp --dry-run"],
    "use": ["use glm --fastest --min-ctx 64k", "use glm 64k/92/q8_0+mtp --restart"],
    "pin": ["pin glm", "pin glm --update --restart"],
    "unit": ["unit glm --user --install"],
    "status": ["status glm"],
    "wait": ["wait glm --timeout 600"],
    "export": ["export llama-swap > config.yaml"],
    "report": ["report glm -o report.html"],
}
