"""Train on several machines. The script is the same as on one; only the launch differs.

On each machine, with its own --node-rank:

    torchrun --nnodes 2 --node-rank 0 --nproc-per-node 1 \\
        --master-addr FIRST_MACHINE --master-port 29500 examples/two_machines.py

`python examples/two_machines.py` tries it here: it starts both launchers on the loopback address.
"""

import os
import socket
import subprocess
import sys

MACHINES = 2
LOOPBACK = "127.0.0.1"


def train():
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    import ddpfix

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(x, (x[:, 0] > x[:, 1]).long())

    model = ddpfix.prepare(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2)))
    loader = ddpfix.shard(DataLoader(dataset, batch_size=16, shuffle=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(5):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()

    with torch.no_grad():
        accuracy = (model(x.to(device)).argmax(1).cpu() == dataset.tensors[1]).float().mean()
        total = sum(parameter.double().sum() for parameter in model.parameters())
    where = f"machine {os.environ['GROUP_RANK']}, rank {os.environ['RANK']}, {device}"
    sys.stdout.write(
        f"{where}: {len(loader)} batches to an epoch, accuracy {accuracy:.2f}, weights sum to {total:.9f}\n"
    )


def start_both_launchers():
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={MACHINES}", "--nproc-per-node=1"]
    command += [f"--master-addr={LOOPBACK}", f"--master-port={port}"]
    # Both would claim this machine's first GPU, so they stay on the CPU.
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": interface}
    launchers = [
        subprocess.Popen([*command, f"--node-rank={node}", __file__], env=environment)
        for node in range(MACHINES)
    ]
    try:
        return max(abs(launcher.wait(timeout=120)) for launcher in launchers)
    finally:
        for launcher in launchers:
            launcher.terminate()


if __name__ == "__main__":
    sys.exit(train() if "RANK" in os.environ else start_both_launchers())
