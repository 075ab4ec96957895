"""Writes dashboards/matinee.json. Edit this file, never the JSON, and run `make docs`."""

from dataclasses import dataclass
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.builders.common import ReduceDataOptions, VizLegendOptions, VizTooltipOptions
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, VariableOption, VariableRefresh

OUTPUT_PATH = Path(__file__).parent / "dashboards" / "matinee.json"
DATA_SOURCE = common.DataSourceRef(type_val="prometheus", uid="prometheus")
GRID_WIDTH = 24


@dataclass(frozen=True)
class Graph:
    title: str
    description: str
    query: str
    unit: str = "short"
    legend: str = "{{run}}"


def format_selector(name: str, labels: str = "") -> str:
    return f'matinee_{name}{{run=~"$run"{labels}}}'


def format_rate(name: str, labels: str = "") -> str:
    return f"rate({format_selector(f'{name}_total', labels)}[$__rate_interval])"


def join_queries(**queries: str) -> str:
    """Return the union of `queries`, with each keyword as the label `kind`. A run may lack some of the series."""
    return " or ".join(f'label_replace({query}, "kind", "{kind}", "", "")' for kind, query in queries.items())


BY_KIND = "{{run}}: {{kind}}"
LEARNER_WORK = format_rate("work_seconds", ',role="learner"')

ROWS = {
    "Learning": [
        Graph("Score", "Mean raw reward of each environment's latest whole episodes.", format_selector("score")),
        Graph(
            "Episode length",
            "Mean steps of each environment's latest episodes.",
            format_selector("episode_length_steps"),
        ),
        Graph(
            "Loss and Q-value",
            "Only DQN has Q-values. They should settle near the discounted, clipped return.",
            join_queries(loss=format_selector("loss"), Q=format_selector("q_value")),
            legend=BY_KIND,
        ),
        Graph(
            "Exploration",
            "DQN's share of random actions, or the entropy of REINFORCE's policy in nats.",
            join_queries(epsilon=format_selector("epsilon"), entropy=format_selector("entropy")),
            legend=BY_KIND,
        ),
        Graph("Learning rate", "As the schedule sets it.", format_selector("learning_rate"), "sci"),
        Graph("Steps", "Steps taken so far by all actors.", format_selector("steps_total")),
    ],
    "Throughput": [
        Graph(
            "Acting, a second",
            "An Atari step is four frames.",
            join_queries(steps=format_rate("steps"), frames=format_rate("frames")),
            legend=BY_KIND,
        ),
        Graph("Updates a second", "Optimizer steps.", format_rate("updates")),
        Graph("Samples a second", "Transitions that the learner trains on.", format_rate("samples")),
        Graph(
            "Time spent waiting",
            "The share of its time that each side waits for the other. The side that does not wait is the limit.",
            f"{format_rate('wait_seconds')} / ({format_rate('wait_seconds')} + {format_rate('work_seconds')} > 0)",
            "percentunit",
            "{{run}}: {{role}}",
        ),
        Graph(
            "Update latency",
            "The learner's working time for one update, without waits.",
            f"{LEARNER_WORK} / ignoring (role) ({format_rate('updates')} > 0)",
            "s",
        ),
        Graph(
            "Weights' lag",
            "Updates by which the actors' weights trail the learner's.",
            format_selector("weights_lag_updates"),
        ),
    ],
    "Replay": [
        Graph("Transitions", "Levels off at --capacity.", format_selector("replay_transitions")),
        Graph(
            "Memory",
            "The compressed segments, and all that Redis holds.",
            join_queries(replay=format_selector("replay_bytes"), Redis=format_selector("redis_memory_bytes")),
            "bytes",
            BY_KIND,
        ),
        Graph("Age", "Time since the oldest segment was stored.", format_selector("replay_age_seconds"), "s"),
    ],
    "Health": [
        Graph("Actors", "Follows the nodes that join and vanish.", format_selector("actors")),
        Graph(
            "Restarts",
            "Processes started again since the run began.",
            join_queries(
                actors=format_selector("actor_restarts_total"),
                learner=format_selector("learner_restarts_total"),
                Redis=format_selector("redis_restarts_total"),
            ),
            legend=BY_KIND,
        ),
        Graph(
            "Checkpoint age",
            "The work that losing the learner would cost.",
            format_selector("checkpoint_age_seconds"),
            "s",
        ),
        Graph(
            "Failures",
            "Checkpoints that could not be written, and malformed segments that were skipped.",
            join_queries(
                checkpoints=format_selector("checkpoint_failures_total"),
                segments=format_selector("segments_skipped_total"),
            ),
            legend=BY_KIND,
        ),
        Graph(
            "Redis's fullness",
            "Its memory as a share of maxmemory, or of the machine's if that is not set.",
            f"{format_selector('redis_memory_bytes')} / {format_selector('redis_memory_limit_bytes')}",
            "percentunit",
        ),
        Graph("Weights' version", "Rises whenever the learner publishes weights.", format_selector("weights_version")),
        Graph("GPU use", "Zero without a GPU.", format_selector("gpu_busy_ratio"), "percentunit"),
        Graph("GPU memory", "Zero without a GPU.", format_selector("gpu_memory_bytes"), "bytes"),
        Graph("Episodes", "Whole episodes finished so far.", format_selector("episodes_total")),
    ],
}


def build_query(expression: str, legend: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id("A").expr(expression).legend_format(legend)


def build_bottleneck_panel() -> stat.Panel:
    return (
        stat.Panel()
        .title("What limits the run")
        .description("The figure is the share of its time that the other side waits.")
        .with_target(build_query(format_selector("bottleneck_info"), "{{run}}: {{advice}}").instant())
        .reduce_options(ReduceDataOptions().calcs(["lastNotNull"]))
        .text_mode(common.BigValueTextMode.VALUE_AND_NAME)
        .graph_mode(common.BigValueGraphMode.NONE)
        .color_mode(common.BigValueColorMode.NONE)
        .orientation(common.VizOrientation.HORIZONTAL)
        .unit("percentunit")
        .decimals(0)
        .span(GRID_WIDTH)
        .height(4)
    )


def build_graph_panel(graph: Graph) -> timeseries.Panel:
    return (
        timeseries.Panel()
        .title(graph.title)
        .description(graph.description)
        .with_target(build_query(graph.query, graph.legend).range())
        .unit(graph.unit)
        .legend(VizLegendOptions().show_legend(True))
        .tooltip(VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI))
        .span(GRID_WIDTH // 3)
        .height(8)
    )


def build_run_variable() -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable("run")
        .label("Run")
        .datasource(DATA_SOURCE)
        .query("label_values(matinee_steps_total, run)")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(VariableOption(selected=True, text="All", value="$__all"))
    )


def render_dashboard() -> str:
    builder = (
        dashboard.Dashboard("Matinee")
        .uid("matinee")
        .refresh("5s")
        .time("now-15m", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(build_run_variable())
        .with_panel(build_bottleneck_panel().datasource(DATA_SOURCE))
    )
    for title, graphs in ROWS.items():
        builder.with_row(dashboard.Row(title))
        for graph in graphs:
            builder.with_panel(build_graph_panel(graph).datasource(DATA_SOURCE))
    built = builder.build()
    for number, panel in enumerate(built.panels or [], start=1):
        panel.id_val = number
    return JSONEncoder(sort_keys=True, indent=2).encode(built) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_dashboard(), encoding="utf-8")
