"""The ``lightning_xai`` command: arguments in, printing out, and nothing else."""

COMMANDS = {
    "demo": "Train a small model with a shortcut, compare methods on it, and audit it. Offline.",
    "fit": "Train a method, and its earlier stage if needed; then test the best checkpoint.",
    "validate": "Score a trained run on the validation split.",
    "test": "Score a trained run on the test split.",
    "predict": "Write a trained run's predictions and maps for the test split.",
    "evaluate": "Score explainers by metrics, training what that needs; then write a report.",
    "sweep": "Run a W&B sweep file on this machine, with no account; then write a report.",
    "report": "Write a page and tables that compare finished runs.",
    "export": "Write a trained run as safetensors, with a config and a model card, to share.",
    "audit": "Find a model's mistakes and shortcuts in labelled images; then write a page.",
    "recommend": "Race the methods that fit a model on your images, and name the one to use.",
    "explain": "Draw heatmaps for image files, with any model and method.",
}
