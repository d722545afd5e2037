#!/bin/sh
# Runs the installed command on tiny subsets, and writes to runs/ in the current folder.
set -eux
tiny() {
    lightning_xai "$@" --data.limit 16 --data.batch_size 8 --trainer.max_epochs 1
}

for method in ea pa diffmask; do
    tiny fit --config "$method.yaml" --earlier_stage.trainer.max_epochs 1
done
tiny evaluate --config aha.yaml --earlier_stage.trainer.max_epochs 1 --evaluation.images 3
lightning_xai sweep smoke.yaml
test -s runs/sweep-smoke/report.html
