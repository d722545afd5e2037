"""The check of the examples fails for each kind of mistake."""

import pytest

from tests.docs.examples import examples
from tests.docs.reader import failures, runs_elsewhere

EXPLAIN = "lightning_xai explain cat.jpg --model resnet18.a1_in1k --method centre --out maps"
WRONG = {
    "a flag": ("sh", f"{EXPLAIN} --colour red", "--colour"),
    "a file": ("sh", EXPLAIN.replace("cat", "dog"), "dog.jpg"),
    "an order": ("sh", f"{EXPLAIN}\n{EXPLAIN}", "--overwrite"),
    "a config": ("sh", "lightning_xai fit --config cpu/ia.yaml --data.root ~/data", "cpu/ia.yaml'"),
    "a marked flag": ("sh", "srun lightning_xai fit -c ia.yaml --gpus 4  # Needs: GPUs", "--gpus"),
    "a marked method": ("sh", f"# Needs: hours\n{EXPLAIN} --method rose", "'rose'"),
    "no mark": ("sh", "pip install .  # Needs: a clone\nmake test", "Add '# Needs"),
    "an import": ("python", "from lightning_xai import load_model", "ImportError"),
    "a call": ("python", "import lightning_xai as lx; lx.draw", "AttributeError"),
    "a key": ("yaml", "trainer: {epochs: 1}", "epochs"),
    "a language": ("", "print(1)", "Label the block"),
    "a command as text": ("text", EXPLAIN, "Label the block"),
}


@pytest.mark.parametrize(("language", "text", "reason"), WRONG.values(), ids=WRONG)
def test_a_mistake_is_found(language, text, reason, home):
    ((_, error),) = failures(f"```{language}\n{text}\n```\n", home)
    assert reason in error


def test_commands_are_found_in_prose_tables_lists_and_loops():
    page = """Run `lightning_xai fit
--config a.yaml` (needs a GPU), which `lightning_xai sweep` repeats.

| `lightning_xai report runs` | `other` |

1. Then:
   ```bash
   for seed in 0 1; do
       lightning_xai test \\
   --seed_everything $seed
   done
   # Needs: Docker
   docker ps
   ```
"""
    assert [(one.line, " ".join(one.words), one.needs) for one in examples(page)] == [
        (1, "lightning_xai fit --config a.yaml", "a GPU"),
        (4, "lightning_xai report runs", None),
        (9, "lightning_xai test --seed_everything 0", None),
        (9, "lightning_xai test --seed_everything 1", None),
        (13, "docker ps", "Docker"),
    ]


@pytest.mark.parametrize(
    ("line", "spared"),
    [
        ("fit --config cpu/pets_ia.yaml --data.root=data", True),
        ("sweep pipeline.yaml --out runs -- --data.root data", True),
        ("fit --config ia.yaml --model.lr 0.1", False),
        ("fit --config mine.yaml", False),
        ("fit --config evaluate.yaml", False),
        ("evaluate --config ia.yaml", False),
        ("sweep pipeline.yaml -- --config ea.yaml", False),
    ],
)
def test_only_what_other_tests_run_is_spared(line, spared):
    assert runs_elsewhere(line.split()) == spared
