"""The whole cluster's metrics. Those that vLLM also has bear its names."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from moeray.cluster.status import Report, can_serve
from moeray.workers.engine.messages import TOKEN_GAPS, Finish

SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
TOKENS = [4**power for power in range(11)]
SUCCESSES = ("stop", "length")
FAILURES = ("cancelled", "unavailable", "error")

# A worker's counter, its name under `moeray_`, and its help. A `_total` only ever grows.
WORKER_METRICS = (
    ("up", "worker_up", "1 if the worker is ready"),
    ("progress", "worker_loaded_ratio", "Share of its weights loaded, 0 to 1"),
    ("restarts", "worker_restarts_total", "Deaths of the worker that the router saw"),
    ("resident_bytes", "worker_resident_memory_bytes", "Resident memory"),
    ("running", "num_requests_running", "Requests in the batch"),
    ("waiting", "num_requests_waiting", "Requests that wait for a place in the batch"),
    ("kv_usage", "kv_cache_usage_perc", "Share of the KV pool that requests hold, 0 to 1"),
    ("prompt_tokens", "prompt_tokens_total", "Prompt tokens, cached or not"),
    ("prefilled_tokens", "prefill_tokens_total", "Prompt tokens computed, as the work goes on"),
    ("encoded_images", "encoded_images_total", "Images, or tiles of them, that were encoded"),
    ("generated_tokens", "generation_tokens_total", "Generated tokens"),
    ("prompt_tokens", "prefix_cache_queries_total", "Prompt tokens looked for in the caches"),
    ("cached_tokens", "prefix_cache_hits_total", "Prompt tokens found in the pool or on disk"),
    ("restored_tokens", "external_prefix_cache_hits_total", "Tokens read from the cache service"),
    ("unresumable_tokens", "prefix_cache_no_snapshot_tokens_total", "Had KV but no snapshot"),
    ("drafts", "spec_decode_num_drafts_total", "Drafts verified"),
    ("draft_tokens", "spec_decode_num_draft_tokens_total", "Tokens in those drafts"),
    ("accepted_tokens", "spec_decode_num_accepted_tokens_total", "Those that were right"),
    ("preemptions", "num_preemptions_total", "Requests put back to free KV pages"),
    ("shifted_tokens", "context_shift_tokens_total", "Tokens dropped from full contexts"),
    ("steps", "steps_total", "Forward passes"),
    ("step_seconds", "step_seconds_total", "Time in forward passes and in drafting"),
    ("voided_steps", "voided_steps_total", "Forward passes that lost an expert worker"),
    ("mailbox_calls", "mailbox_calls_total", "Layers sent to the experts by shared memory"),
    ("object_ref_calls", "object_ref_calls_total", "Layers sent to the experts by object ref"),
    ("tcp_calls", "tcp_calls_total", "Layers sent to the experts by TCP"),
    ("tcp_sent_bytes", "tcp_sent_bytes_total", "Sent to expert hosts"),
    ("tcp_received_bytes", "tcp_received_bytes_total", "Received from expert hosts"),
    ("expert_wait_seconds", "expert_wait_seconds_total", "Time waiting for the experts"),
    ("transport_seconds", "transport_seconds_total", "Time moving activations"),
    ("expert_calls", "expert_calls_total", "Layers computed"),
    ("expert_tokens", "expert_tokens_total", "Tokens in those layers"),
    ("expert_seconds", "expert_seconds_total", "Time computing experts"),
    ("expert_bytes", "expert_read_bytes_total", "Experts' weights read from memory"),
    ("expert_loaded_bytes", "expert_loaded_bytes_total", "Experts' weights loaded"),
    ("expert_hits", "expert_ram_hits_total", "Experts that a layer needed and found in RAM"),
    ("expert_misses", "expert_ram_misses_total", "Experts that a layer had to read from the disk"),
    ("expert_disk_bytes", "expert_disk_bytes_total", "Experts' weights read from the disk"),
    ("held_experts", "held_experts", "Experts held in each layer"),
    ("resumed_requests", "resumed_requests_total", "Requests moved after a worker was lost"),
    ("gpu_expert_choices", "gpu_expert_choices_total", "Choices of a routed expert"),
    ("gpu_expert_hits", "gpu_expert_hits_total", "Choices of an expert that the GPU holds"),
    ("gpu_expert_swaps", "gpu_expert_swaps_total", "Hot experts replaced"),
    ("gpu_streamed_bytes", "gpu_streamed_bytes_total", "Experts' weights sent for long prefills"),
    ("gpu_stream_from", "gpu_stream_threshold_tokens", "The smallest step that streams experts"),
    ("gpu_graphs", "gpu_graphs", "Decode batch sizes recorded as CUDA graphs"),
    ("unsaved_pages", "cache_unsaved_blocks", "Blocks on their way to the cache service"),
    ("store_errors", "cache_errors_total", "Failed calls to the cache service"),
    ("cache_blocks", "cache_blocks", "Blocks on disk"),
    ("cache_bytes", "cache_bytes", "Size of the blocks on disk"),
    ("cache_evicted", "cache_evicted_blocks_total", "Blocks removed to make room"),
    ("cache_refused", "cache_refusals_total", "Times that a prefix did not fit in the cache"),
    ("cache_damaged", "cache_damaged_blocks_total", "Blocks that failed their check"),
)


@dataclass
class Tally:
    """One reply's counts and times."""

    prompt_tokens: int
    started: float
    worker: str = ""
    cached_tokens: int = 0
    computed_tokens: int = 0  # of the prompt, cached ones included
    completion_tokens: int = 0
    first_token_at: float | None = None
    last_token_at: float = 0.0
    finish: Finish | None = None


class Metrics:
    def __init__(self, model_name: str) -> None:
        disable_created_metrics()
        self._model_name, self._started = model_name, time.time()
        self._reports: Sequence[Report] = ()
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def histogram(name: str, help: str, buckets: Sequence[float]) -> Histogram:
            family = Histogram(
                name, help, ["model_name"], "moeray", registry=registry, buckets=buckets
            )
            return family.labels(model_name)

        def outcomes(name: str, help: str, reasons: Sequence[str]) -> dict[str, Counter]:
            """Each starts at 0: Prometheus sees no increase in a series that starts at 1."""
            labels = ["model_name", "finished_reason"]
            family = Counter(name, help, labels, "moeray", registry=registry)
            return {reason: family.labels(model_name, reason) for reason in reasons}

        self._first = histogram("time_to_first_token_seconds", "Wait for the first token", SECONDS)
        self._whole = histogram("e2e_request_latency_seconds", "Time to the last token", SECONDS)
        self._pace = histogram(
            "request_time_per_output_token_seconds", "A request's mean time between tokens", SECONDS
        )
        self._prompt = histogram("request_prompt_tokens", "Length of a prompt", TOKENS)
        self._reply = histogram("request_generation_tokens", "Length of a reply", TOKENS)
        self.lost_tokens = Counter(
            *("prefix_lost_tokens", "Tokens that conversations lost to a changed history"),
            *(["model_name"], "moeray"),
            registry=registry,
        ).labels(model_name)
        self._outcomes = {
            **outcomes("request_success", "Requests that ran to their end", SUCCESSES),
            **outcomes("request_failure", "Accepted requests that did not", FAILURES),
        }

    def record(self, tally: Tally) -> None:
        assert tally.finish
        self._outcomes[tally.finish].inc()
        if tally.first_token_at is None:
            return
        self._first.observe(tally.first_token_at - tally.started)
        if tally.finish in SUCCESSES:
            self._whole.observe(tally.last_token_at - tally.started)
            self._prompt.observe(tally.prompt_tokens)
            self._reply.observe(tally.completion_tokens)
            if tally.completion_tokens > 1:
                seconds = tally.last_token_at - tally.first_token_at
                self._pace.observe(seconds / (tally.completion_tokens - 1))

    def render(self, reports: Sequence[Report]) -> bytes:
        self._reports = reports
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield self._gauge("healthy", "1 if /health answers 200", can_serve(self._reports))
        yield self._gauge("start_time_seconds", "When the router started", self._started)
        workers = {report.member.name: _counters(report) for report in self._reports}
        for counter, name, help in WORKER_METRICS:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"moeray_{name}", help, labels=["model_name", "worker"])
            for worker, counters in workers.items():
                if counter in counters:
                    family.add_metric([self._model_name, worker], counters[counter])
            yield family
        yield self._token_gaps(workers)

    def _token_gaps(self, workers: Mapping[str, Mapping[str, Any]]) -> Metric:
        name, help = "moeray_inter_token_latency_seconds", "Time between a request's tokens"
        family = HistogramMetricFamily(name, help, labels=["model_name", "worker"])
        bounds = [*map(str, TOKEN_GAPS), "+Inf"]
        for worker, counters in workers.items():
            if counts := counters.get("token_gaps"):
                buckets = list(zip(bounds, accumulate(counts), strict=True))
                family.add_metric(
                    [self._model_name, worker], buckets, counters["token_gap_seconds"]
                )
        return family

    def _gauge(self, name: str, help: str, value: float) -> Metric:
        family = GaugeMetricFamily(f"moeray_{name}", help, labels=["model_name"])
        family.add_metric([self._model_name], value)
        return family


def _counters(report: Report) -> dict[str, Any]:
    """With what the router knows even of a worker that does not answer."""
    status = report.status
    known = {"up": status.ready, "progress": status.progress, "restarts": status.restarts}
    return {**known, **report.counters}
