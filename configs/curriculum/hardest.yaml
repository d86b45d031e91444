_target_: vla_rl.curriculum.Curriculum
rule: hardest
temperature: 0.5
starts: 50  # placements for each task; null: fresh ones, and only the task is chosen
window: 20
