"""The speed and accuracy of each trade, beside the model as it was trained. No HTTP.

All take turns on one copy of the experts' weights for each layout of the cores. With `shared`,
attention and the experts both use every core. With `apart`, attention has the first half.
"""

import argparse
import os
import statistics
from pydoc_data.topics import topics

import numpy as np

from moeray.cluster.text import Tokenizer
from moeray.cluster.verify.losses import Loss, predictions, rate
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import pages_for
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.hub import resolve
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.trades import Trades
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.mailbox import MailboxExperts, MailboxServer
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.load import load_model
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.step import Capacity
from moeray.workers.planning.plan import Plan

PIECE, DECODED = 512, 24
CAPACITY = Capacity(pages_for(PIECE), PIECE, step_tokens=PIECE)
CPUS = sorted(os.sched_getaffinity(0))
TRADES = {
    "--experts-per-token 6": Trades(6),
    "--experts-per-token 4": Trades(4),
    "--experts-per-token 6 --expert-scale 0.9": Trades(6, 0.9),
    "--experts-per-token 4 --expert-scale 0.8": Trades(4, 0.8),
    **{f"--deferred-experts {count}": Trades(deferred_experts=count) for count in (2, 4, 6)},
}


def accuracy(checkpoint: Checkpoint, tokens: list[int], pieces: int) -> None:
    threads = ThreadPool(CPUS)
    experts = InProcessExperts(ExpertShard(checkpoint, threads, 0, 1))
    starts = np.linspace(0, len(tokens) - PIECE - 1, pieces, dtype=int)
    following = [token for start in starts for token in tokens[start + 1 : start + PIECE + 1]]

    def predicted(trades: Trades) -> np.ndarray:
        model = load_model(
            trades.apply(checkpoint), Plan(CAPACITY), threads, ExpertWorkers(experts)
        )
        return np.concatenate([predictions(model, tokens[at : at + PIECE]) for at in starts])

    trained = predicted(Trades())
    for name, trades in TRADES.items():
        loss = Loss.between(trained, predicted(trades), following)
        print(
            f"{name}: perplexity {loss.trained_perplexity:.2f} to {loss.perplexity:.2f} "
            f"({loss.perplexity / loss.trained_perplexity - 1:+.1%}), KL {loss.divergence:.3f}, "
            f"same first choice {loss.agreement:.0%}",
            flush=True,
        )


def speed(checkpoint: Checkpoint, tokens: list[int], rounds: int, shared: bool) -> None:
    half = len(CPUS) // 2
    threads = ThreadPool(CPUS if shared else CPUS[:half])
    shard = ExpertShard(checkpoint, ThreadPool(CPUS if shared else CPUS[half:]), 0, 1)
    servers = []

    def load(trades: Trades) -> Decoder:
        traded = trades.apply(checkpoint)
        shard.spec = traded.spec  # which shapes the slots
        servers.append(MailboxServer(shard, clients=1, placement=0))
        experts = MailboxExperts([servers[-1].address], 0, 0, threads, shared)
        return load_model(traded, Plan(CAPACITY), threads, ExpertWorkers(experts))

    same_work = {name: trades for name, trades in TRADES.items() if not trades.expert_scale}
    models = [load(trades) for trades in (Trades(), *same_work.values())]
    for work, count, step, times in (("decode", DECODED, 1, 4), ("prefill", PIECE, PIECE, 1)):
        runs = [[rate(m, tokens[:count], step) for m in models] for _ in range(rounds * times)]
        print(f"{work}, {'shared' if shared else 'apart'}: {np.median(runs, 0)[0]:.1f} tokens/s")
        for at, name in enumerate(same_work, 1):
            print(f"  {name}: {statistics.median(run[at] / run[0] for run in runs):.2f}")
    for server in servers:
        server.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("figure", choices=["accuracy", "shared", "apart"])
    parser.add_argument("model", help="One with 8 experts per token.")
    parser.add_argument("--rounds", type=int, default=4, help=f"Of {PIECE} tokens each.")
    args = parser.parse_args()
    checkpoint, vocabulary = open_checkpoint(resolve(args.model))
    tokens = Tokenizer(vocabulary).encode("\n".join(topics.values()))
    if args.figure == "accuracy":
        accuracy(checkpoint, tokens, args.rounds)
    else:
        speed(checkpoint, tokens, args.rounds, args.figure == "shared")


if __name__ == "__main__":
    main()
