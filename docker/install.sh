#!/usr/bin/env bash
# Installs the checkout, Horovod and the experiments' needs into the Python on PATH.
# Usage: install.sh [--system] [--models]
#   --system  also install Debian's or Ubuntu's packages, as root
#   --models  also install the definitions of the paper's models, to train them for real
set -euo pipefail
cd "$(dirname "$0")/.."

for option in "$@"; do
    case "$option" in
        --system | --models) ;;
        *) echo "install.sh: unknown option $option. Use --system or --models." >&2; exit 2 ;;
    esac
done
if [[ " $* " == *" --system "* ]]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        cmake g++ make libopenmpi-dev openmpi-bin iproute2 openssh-client openssh-server
fi
python -m pip install --quiet "${TORCH:-torch}" ${TORCH_INDEX:+--index-url "$TORCH_INDEX"}
python -m pip install --quiet -e ".[mpi]"
python -m ascwfbp install-horovod
if [[ " $* " == *" --models "* ]]; then
    python -m pip install --quiet transformers requests
    python -m pip install --quiet --no-deps pytorchcv==0.0.74
fi
