"""A whole suite from one demonstration a task, by way of a teacher that reads the true state."""

from pathlib import Path

from vla_rl._benchmarks._stages import DEEP_CLONE, Result, stage


def few_demos(out: Path, seed: int, suite: str) -> Result:
    """Clone a teacher from the ten demonstrations. PPO improves it, and then its student, which sees pixels."""
    seeded = f"seed={seed}"
    stage(out / "demos", "demos", f"env.tasks={suite}", "episodes=1", seeded)
    data = f"data={out / 'demos'}"

    small = ["policy.network=privileged", "policy.width=128", "policy.horizon=4"]
    stage(out / "teacher-cloned", "sft", data, *small, "steps=2000", "batch_size=128", "learning_rate=3e-3", seeded)
    ppo = ["train", "recipe=suite", "env.max_steps=200", seeded]
    teacher = stage(out / "teacher", *ppo, f"policy={out / 'teacher-cloned'}")

    lessons = [f"teacher={out / 'teacher'}", "teacher_episodes=640"]
    stage(out / "student", "sft", data, *DEEP_CLONE, "steps=10000", *lessons, seeded)
    gently = ["algorithm.learning_rate=5e-5", "validation_episodes=10"]
    student = stage(out / "improved", *ppo, f"policy={out / 'student'}", *gently)
    after = stage(out / "after", "eval", f"policy={out / 'improved'}")

    stage(out / "cloned", "sft", data, *DEEP_CLONE, "steps=1000", seeded)
    before = stage(out / "before", "eval", f"policy={out / 'cloned'}")
    arms = {
        "before": before,
        "teacher-cloned": teacher["before"],
        "teacher": teacher["after"],
        "student": student["before"],
        "after": after,
    }
    return {
        "arms": arms,
        "note": "The teacher reads the true state, and only before and after play all the official starts.",
    }
