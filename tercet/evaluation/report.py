"""The summary of a run, as text for the terminal."""

from typing import Any

from tercet.evaluation.tables import aligned, number, with_interval


def _verdict(rate: str, change: dict[str, float]) -> str:
    word = "higher" if change["low"] > 0 else "lower" if change["high"] < 0 else "no clear change"
    points = {name: 100 * value for name, value in change.items()}
    return "  {rate}: {change:+.1f} points ({low:+.1f} to {high:+.1f}), {word}".format(rate=rate, word=word, **points)


def spread_lines(seeds: list[int], spread: dict[str, dict[str, float]]) -> list[str]:
    cells = [[name, *(number(value, 3) for value in figures.values())] for name, figures in spread.items()]
    return [f"Over the seeds {', '.join(map(str, seeds))}", *aligned([["", "mean", "sd", "min", "max"], *cells])]


def _reward_model(summary: dict[str, Any]) -> str:
    if summary["accuracy"] is None and summary.get("auc") is not None:
        return (
            f"AUC {with_interval(summary['auc'], summary['auc_interval'])}; by length {number(summary['length_auc'])}"
        )
    rules = f"longer wins {number(summary['longer_wins'])}, shorter wins {number(summary['shorter_wins'])}"
    return f"accuracy {with_interval(summary['accuracy'], summary['accuracy_interval'])}; {rules}"


def describe(summary: dict[str, Any]) -> str:
    sft, reward, ppo = (summary["stages"][name] for name in ("sft", "reward_model", "ppo"))
    lines = [
        f"SFT           held-out loss {number(sft['held_out_loss_before'])} -> {number(sft['held_out_loss'])}, "
        f"stop rate {number(sft['stop_rate'])}",
        f"Reward model  held-out {_reward_model(reward)}",
        f"PPO           held-out reward {number(ppo['held_out_reward_before'])} -> "
        f"{number(ppo['held_out_reward'])}, KL {number(ppo['held_out_kl'])} nats",
        *(f"              warning: {warning}" for warning in ppo["warnings"]),
        "",
        f"Greedy replies to {summary['models']['ppo']['n']} held-out prompts, with 95% intervals",
        f"{'model':<7}{'followed':<22}{'correct':<22}{'stopped':<9}tokens",
    ]
    models = dict(summary["models"])
    if len(summary.get("rounds", [])) > 1:
        del models["ppo"]
        models |= {f"ppo {count}": row for count, row in enumerate(summary["rounds"], 1)}
    for name, row in models.items():
        followed, correct = (with_interval(row[rate], row[f"{rate}_interval"]) for rate in ("followed", "correct"))
        lines.append(f"{name:<7}{followed:<22}{correct:<22}{row['stopped']:<9.2f}{row['tokens']:.1f}")
    lines += ["", "PPO against SFT, on the same prompts"]
    lines += [_verdict(rate, change) for rate, change in summary["ppo_against_sft"].items()]
    # An average can hide a constraint that PPO gave up on.
    before, after = (summary["models"][name]["followed_by_constraint"] for name in ("sft", "ppo"))
    lines += [f"  followed, {kind}: {before[kind]:.2f} -> {after[kind]:.2f}" for kind in before]
    if summary["models"]["ppo"]["followed"] is None and summary["models"]["ppo"]["correct"] is None:
        lines.append("  These prompts carry no checks or answers, so only reading the replies can tell more.")
    if "spread" in summary:
        lines += ["", *spread_lines(summary["seeds"], summary["spread"])]
    return "\n".join(lines)
