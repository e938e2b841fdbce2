"""The summary of a run, as text for the terminal."""

from typing import Any

from tercet.evaluation.tables import number, with_interval


def _verdict(rate: str, change: dict[str, float]) -> str:
    word = "higher" if change["low"] > 0 else "lower" if change["high"] < 0 else "no clear change"
    points = {name: 100 * value for name, value in change.items()}
    return "  {rate}: {change:+.1f} points ({low:+.1f} to {high:+.1f}), {word}".format(rate=rate, word=word, **points)


def describe(summary: dict[str, Any]) -> str:
    sft, reward, ppo = (summary["stages"][name] for name in ("sft", "reward_model", "ppo"))
    lines = [
        f"SFT           held-out loss {number(sft['held_out_loss_before'])} -> {number(sft['held_out_loss'])}, "
        f"stop rate {number(sft['stop_rate'])}",
        f"Reward model  held-out accuracy {with_interval(reward['accuracy'], reward['accuracy_interval'])}; "
        f"longer wins {number(reward['longer_wins'])}, shorter wins {number(reward['shorter_wins'])}",
        f"PPO           held-out reward {number(ppo['held_out_reward_before'])} -> "
        f"{number(ppo['held_out_reward'])}, KL {number(ppo['held_out_kl'])} nats",
        *(f"              warning: {warning}" for warning in ppo["warnings"]),
        "",
        f"Greedy replies to {summary['models']['ppo']['n']} held-out prompts, with 95% intervals",
        f"{'model':<7}{'followed':<22}{'correct':<22}{'stopped':<9}tokens",
    ]
    for name, row in summary["models"].items():
        followed, correct = (with_interval(row[rate], row[f"{rate}_interval"]) for rate in ("followed", "correct"))
        lines.append(f"{name:<7}{followed:<22}{correct:<22}{row['stopped']:<9.2f}{row['tokens']:.1f}")
    lines += ["", "PPO against SFT, on the same prompts"]
    lines += [_verdict(rate, change) for rate, change in summary["ppo_against_sft"].items()]
    # An average can hide a constraint that PPO gave up on.
    before, after = (summary["models"][name]["followed_by_constraint"] for name in ("sft", "ppo"))
    lines += [f"  followed, {kind}: {before[kind]:.2f} -> {after[kind]:.2f}" for kind in before]
    if summary["models"]["ppo"]["followed"] is None and summary["models"]["ppo"]["correct"] is None:
        lines.append("  These prompts carry no checks or answers, so only reading the replies can tell more.")
    return "\n".join(lines)
