"""Every command: its description, its keys, and the function that runs it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vla_rl._settings import assess, commands, deploy, preferences
from vla_rl._settings.commands import CheckpointSettings, DeviceSettings, OutSettings, TemperatureSettings
from vla_rl._settings.critic import CriticSettings, QAuditSettings
from vla_rl._settings.data_sets import ExportDataSettings, InspectDataSettings
from vla_rl._settings.demos import DemosSettings
from vla_rl._settings.evaluate import CompareSettings, EvalSettings, ReplaySettings
from vla_rl._settings.fields import Settings
from vla_rl._settings.serve import ServeSettings
from vla_rl._settings.sft import SftSettings
from vla_rl._settings.train import TrainSettings
from vla_rl.cli import _parts, _requirements
from vla_rl.cli._parts import Config, Group, defaults_of
from vla_rl.cli._run import Job, acting, arms, learning, progress, tools


@dataclass(frozen=True, kw_only=True)
class Command:
    """What `vla-rl NAME` takes, and does."""

    name: str
    description: str  # a line of summary, then examples and remarks
    settings: tuple[type[Settings], ...]
    groups: tuple[Group, ...] = ()
    lists: tuple[str, ...] = ()  # keys that hold several paths
    checks: tuple[Callable[[Config], None], ...] = ()
    uses_ranks: bool = False
    run: Callable[[Job], int | None]  # it may return an exit status

    @property
    def defaults(self) -> Config:
        """Return the keys outside its groups, and their defaults."""
        return {key: value for settings in self.settings for key, value in defaults_of(settings).items()}

    @property
    def name_lists(self) -> tuple[str, ...]:
        """Return the keys that hold several names or paths, with commas between them."""
        return ("env.tasks", *self.lists)

    @property
    def shares_cores(self) -> bool:
        """Return whether it runs a policy in turns with something else, such as the simulator."""
        return "policy" in self.defaults and self.name != "sft"

    @property
    def always_writes(self) -> bool:
        """Return whether it makes a folder under runs/ when it is given none."""
        return OutSettings in self.settings


_COMMANDS = (
    Command(
        name="demos",
        description="""
            Record an expert, with pushes and its corrections, as a LeRobot v3.0 data set.

              vla-rl demos env.tasks=libero_object/0 episodes=50 out=runs/demos
              vla-rl demos policy=runs/cloned rollouts=true episodes=100 out=runs/rollouts

            The scripted expert is filmed by both cameras, at 64 px, unless env says otherwise.
            """,
        settings=(commands.DemosCommandSettings, DemosSettings, TemperatureSettings, OutSettings),
        groups=(_parts.ENV,),
        checks=(_requirements.policy,),
        run=learning.demos,
    ),
    Command(
        name="sft",
        description="""
            Clone demonstrations into a policy.

              vla-rl sft data=runs/demos out=runs/cloned
              vla-rl sft data=runs/demos policy=HuggingFaceTB/SmolVLM-256M-Instruct policy.freeze_backbone=true
            """,
        settings=(SftSettings, OutSettings),
        checks=(_requirements.data,),
        uses_ranks=True,
        run=learning.sft,
    ),
    Command(
        name="train",
        description="""
            Improve a policy by GRPO, PPO or off-policy RL.

              vla-rl train policy=runs/cloned 'env.shift={basket_1:[0.1,0]}' reward=stage out=runs/rl
              vla-rl train policy=runs/cloned reward=milestones reward.model=runs/critic
              vla-rl train resume=true out=runs/rl

            reward=stage pays for the simulator's own progress, and reward=env passes on the environment's own reward.
            The keys of a model below go under reward.model.
            """,
        settings=(CheckpointSettings, TrainSettings, DeviceSettings, OutSettings),
        groups=(_parts.ENV, _parts.ALGORITHM, _parts.REWARD, _parts.CURRICULUM),
        checks=(_requirements.policy,),
        uses_ranks=True,
        run=learning.train,
    ),
    Command(
        name="eval",
        description="""
            Score a policy on LIBERO's official starts.

              vla-rl eval policy=runs/rl setting=trained compare=runs/cloned
              vla-rl eval policy=scripted env.tasks=libero_goal episodes=10
              vla-rl eval policy=openvla/openvla-7b-finetuned-libero-spatial
            """,
        settings=(
            commands.EvalCommandSettings,
            EvalSettings,
            commands.SteeredSettings,
            TemperatureSettings,
            DeviceSettings,
            OutSettings,
        ),
        groups=(_parts.ENV,),
        checks=(_requirements.policy,),
        uses_ranks=True,
        run=acting.evaluate,
    ),
    Command(
        name="compare",
        description="""
            Set the results of several evaluations side by side, without playing them again.

              vla-rl compare results=runs/eval-cloned,runs/eval-rl
            """,
        settings=(CompareSettings, OutSettings),
        lists=("results",),
        checks=(_requirements.results,),
        run=acting.compare,
    ),
    Command(
        name="replay",
        description="""
            Film any episode of an evaluation again, from its stored actions.

              vla-rl replay result=runs/eval-rl task=libero_object/0 episode=7
            """,
        settings=(ReplaySettings, OutSettings),
        checks=(_requirements.result,),
        run=acting.replay,
    ),
    Command(
        name="critic",
        description="""
            Train a Q function offline, to steer a policy with.

              vla-rl critic policy=runs/cloned data=runs/demos,runs/rollouts out=runs/q
              vla-rl eval policy=runs/cloned steering=runs/q

            The policy, of any family, lends its features and its greedy chunks.
            """,
        settings=(CheckpointSettings, CriticSettings, TemperatureSettings, DeviceSettings, OutSettings),
        lists=("data",),
        checks=(_requirements.data, _requirements.policy),
        run=learning.critic,
    ),
    Command(
        name="critic audit",
        description="""
            Restore moments in the simulator, run each candidate chunk, and compare the outcomes with a critic's Q.

              vla-rl critic audit policy=runs/cloned steering=runs/q 'env.shift={basket_1:[0.1,0]}'
            """,
        settings=(CheckpointSettings, commands.AuditedCriticSettings, QAuditSettings, DeviceSettings, OutSettings),
        groups=(_parts.ENV,),
        checks=(_requirements.policy, _requirements.critic),
        run=acting.audit_critic,
    ),
    Command(
        name="serve",
        description="""
            Serve a policy to openpi's clients, and to policy=ws://HOST:PORT.

              vla-rl serve policy=runs/rl port=8000
              vla-rl serve policy=runs/cloned steering=runs/critic host=0.0.0.0 api_key_env=POLICY_KEY
            """,
        settings=(CheckpointSettings, ServeSettings, commands.SteeredSettings, TemperatureSettings, DeviceSettings),
        checks=(_requirements.policy,),
        run=acting.serve,
    ),
    Command(
        name="deploy",
        description="""
            Run a policy on an arm, record it, and improve it there.

              vla-rl deploy robot=arm.yaml policy=operator instruction="put the cup on the plate" out=runs/demos
              vla-rl deploy robot=arm.yaml policy=runs/cloned dry_run=true
              vla-rl deploy robot=arm.yaml policy=runs/cloned recipe=arm reward.model=runs/critic episodes=200

            With algorithm=, it learns as it goes, from the operator's verdict or from reward=, and explores at
            algorithm.temperature. reward=pairs also lets its model end an episode. The built-in recipes for an arm are
            arm and vlac. driver._target_= names a Robot of your own. None of this replaces a hardware stop.
            """,
        settings=(
            commands.DeployCommandSettings,
            deploy.DeploySettings,
            commands.SteeredSettings,
            TemperatureSettings,
            DeviceSettings,
            OutSettings,
        ),
        groups=(replace(_parts.ALGORITHM, default=None), replace(_parts.REWARD, default=None), _parts.DRIVER),
        lists=("robot",),
        checks=(_requirements.policy, _requirements.fit_for_an_arm),
        run=arms.deploy,
    ),
    Command(
        name="guard",
        description="""
            Pack the guard, with an arm's profile, as one file for the robot's computer.

              vla-rl guard robot=arm.yaml out=runs/guard

            Copy guard.pyz there, source the ROS 2 workspace, and run `python3 guard.pyz`.
            """,
        settings=(deploy.GuardSettings, OutSettings),
        checks=(_requirements.robot,),
        run=arms.guard,
    ),
    Command(
        name="rehearse",
        description="""
            Publish a LIBERO scene as a ROS 2 arm, in real time, to try `deploy` with no hardware.

              vla-rl rehearse env.tasks=libero_object/0
              vla-rl deploy robot=simulated policy=runs/cloned    # in a second terminal
            """,
        settings=(deploy.RehearseSettings,),
        groups=(_parts.REHEARSAL_SCENE,),
        run=arms.rehearse,
    ),
    Command(
        name="inspect",
        description="""
            Say what a data set holds and what looks wrong in it, or what a checkpoint is and the memory that it needs.

              vla-rl inspect data=runs/demos
              vla-rl inspect policy=openvla/openvla-7b-finetuned-libero-spatial

            Of a data set it reads every frame, and writes a report with a contact sheet.
            Of a checkpoint it reads no weights, and needs only the config and the index of a published one.
            """,
        settings=(commands.InspectSettings, InspectDataSettings, commands.OptionalOutSettings),
        checks=(_requirements.checkpoint_or_data,),
        run=tools.inspect,
    ),
    Command(
        name="export",
        description="""
            Write a data set as LeRobot v3.0, or a trained policy in the layout of the checkpoint that it began as.

              vla-rl export data=libero_object/ out=runs/lerobot
              vla-rl export data=runs/demos redraw=[agentview,frontview] redraw_size=224 out=runs/larger
              vla-rl export policy=runs/rl out=runs/exported

            A policy's LoRA is merged into its weights.
            """,
        settings=(CheckpointSettings, ExportDataSettings, OutSettings),
        checks=(_requirements.checkpoint_or_data,),
        run=tools.export,
    ),
    Command(
        name="progress score",
        description="""
            Draw a progress curve for each episode of a video, a folder or a data set.

              vla-rl progress score data=clip.mp4 model=runs/critic instruction='clean the table'
              vla-rl progress score data=videos/ model=gvl model.vlm=HuggingFaceTB/SmolVLM-256M-Instruct
            """,
        settings=(commands.OneModelSettings, assess.ScoreSettings, OutSettings),
        checks=(_requirements.data,),
        run=progress.score,
    ),
    Command(
        name="progress fit",
        description="""
            Train a pairwise progress model, on one demonstration or thousands.

              vla-rl progress fit data=demo.mp4 instruction='clean the table' out=runs/critic

            Episodes that are labelled as failures help.
            """,
        settings=(assess.FitSettings, OutSettings),
        checks=(_requirements.data,),
        run=progress.fit,
    ),
    Command(
        name="progress bench",
        description="""
            Compare progress models on the same frames, under OpenGVL's protocol.

              vla-rl progress bench data=videos/ model=runs/critic,srpo,counter,gvl:HuggingFaceTB/SmolVLM-256M-Instruct
            """,
        settings=(commands.SeveralModelsSettings, assess.ProgressBenchSettings, OutSettings),
        lists=("model",),
        checks=(_requirements.data,),
        run=progress.bench,
    ),
    Command(
        name="progress audit",
        description="""
            Say whether a progress model is fit to train on, from episodes whose truth is known.

              vla-rl progress audit model=runs/critic
              vla-rl progress audit model=counter data=videos/
            """,
        settings=(commands.OneModelSettings, assess.AuditSettings, OutSettings),
        groups=(_parts.AUDIT_SCENE,),
        checks=(_requirements.audit_scene,),
        run=progress.audit,
    ),
    Command(
        name="progress curate",
        description="""
            Rank a data set's episodes, and write the filter and step weights that `sft` takes.

              vla-rl progress curate data=runs/demos model=runs/critic out=runs/curated
              vla-rl sft data=runs/demos curation=runs/curated
            """,
        settings=(commands.OneModelSettings, assess.CurateSettings, OutSettings),
        checks=(_requirements.data,),
        run=progress.curate,
    ),
    Command(
        name="bench",
        description="""
            Time the official simulator against ours, or split an iteration of training into its parts.

              vla-rl bench
              vla-rl bench env.tasks=libero_goal/3 repeats=5
              vla-rl bench env.engine=warp env.num_envs=1024
              vla-rl bench policy=runs/cloned

            With no policy, only env.tasks and env.renderer apply, and the tasks default to the first of each suite.
            With env.engine=warp, its num_envs, image_size and max_contacts apply in place of the renderer.
            """,
        settings=(commands.BenchSettings, DeviceSettings, OutSettings),
        groups=(_parts.LIBERO_ONLY,),
        checks=(_requirements.bench_keys,),
        run=tools.bench,
    ),
    Command(
        name="preferences label",
        description="""
            Compare clips two at a time: yourself on a local page, by a VLM, or by the simulator's truth.

              vla-rl preferences label data=runs/rollouts out=runs/labels
              vla-rl preferences label data=runs/rollouts labeller=truth labels=100 out=runs/labels
            """,
        settings=(preferences.LabelSettings, OutSettings),
        checks=(_requirements.data,),
        run=progress.label_preferences,
    ),
    Command(
        name="preferences fit",
        description="""
            Learn a reward from compared clips. It then works as a progress model.

              vla-rl preferences fit store=runs/labels test=runs/other-labels out=runs/preferred
            """,
        settings=(preferences.PreferenceFitSettings, OutSettings),
        run=progress.fit_preferences,
    ),
    Command(
        name="tasks",
        description="""
            List the suites, or a suite's tasks, and draw a picture of each.

              vla-rl tasks
              vla-rl tasks env.tasks=libero_goal
              vla-rl tasks env.tasks=libero_goal/3 out=runs/picture
            """,
        settings=(commands.PicturesOutSettings,),
        groups=(_parts.LISTED_TASKS,),
        run=tools.tasks,
    ),
    Command(
        name="doctor",
        description="""
            Say what works on this machine, and how to mend what does not.

              vla-rl doctor
            """,
        settings=(commands.OptionalOutSettings,),
        run=tools.doctor,
    ),
)
COMMANDS = {command.name: command for command in _COMMANDS}
