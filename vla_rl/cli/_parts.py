"""The built-in parts that a word chooses, as in `algorithm=ppo`: each one's class, settings and presets."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vla_rl._settings import algorithms, commands, envs, lerobot, models, policies, rewards, serve
from vla_rl._settings.curriculum import CurriculumSettings
from vla_rl._settings.fields import Settings, rules

Config = dict[str, Any]
TARGET = "_target_"  # the key under which a section names its class


def defaults_of(settings: type[Settings]) -> Config:
    """Return each key's default, with lists in place of tuples, as YAML holds them."""
    defaults = {}
    for entry in dataclasses.fields(settings):
        if entry.name in rules(settings):
            defaults[entry.name] = list(entry.default) if isinstance(entry.default, tuple) else entry.default
    return defaults


def values_for(settings: type[Settings], config: Config) -> Config:
    """Return the entries of `config` that `settings` declares."""
    return {key: config[key] for key in rules(settings) if key in config}


@dataclass(frozen=True)
class Choice:
    """One built-in part."""

    name: str
    target: str | None
    settings: type[Settings] = Settings
    identity: Config = field(default_factory=dict)  # values that tell it from other choices of the same class
    presets: Config = field(default_factory=dict)  # other values that differ from the class's defaults
    unlisted: tuple[str, ...] = ()  # keys of the class that this choice has no use for

    @property
    def defaults(self) -> Config:
        """Return its keys and their values."""
        listed = {key: value for key, value in defaults_of(self.settings).items() if key not in self.unlisted}
        return {**listed, **self.presets, **self.identity}

    def describes(self, values: Config) -> bool:
        """Return whether a section of this class with these values could have come from this choice."""
        if "model" in self.unlisted and any(key.partition(".")[0] == "model" for key in values):
            return False
        return all(values.get(key, value) == value for key, value in self.identity.items())


@dataclass(frozen=True)
class Group:
    """A section of a config, and the choices for it."""

    name: str
    choices: tuple[Choice, ...]
    default: str | None  # None: the section is absent until it is chosen
    fixed: bool = False  # neither another choice nor a user's class can take its place

    @property
    def by_name(self) -> Mapping[str, Choice]:
        """Return the choices under their names."""
        return {choice.name: choice for choice in self.choices}

    def with_target(self, target: object) -> list[Choice]:
        """Return the choices whose class this is. There are none for a user's class."""
        return [choice for choice in self.choices if choice.target == target]


def _simulator(name: str, **presets: Any) -> Choice:
    return Choice(name, "vla_rl.sim.gym.GymEnv", envs.GymSettings, {"simulator": name}, presets)


def _scene(settings: type[Settings], keys: tuple[str, ...] = ("tasks", "shift", "perturb")) -> Group:
    """LIBERO, of which the command leaves only the scene to choose."""
    others = tuple(key for key in rules(settings) if key not in keys)
    return Group("env", (Choice("libero", None, settings, unlisted=others),), "libero", fixed=True)


def _curriculum(rule: str, **presets: Any) -> Choice:
    return Choice(rule, "vla_rl.curriculum.Curriculum", CurriculumSettings, {"rule": rule}, presets)


LIBERO = Choice("libero", "vla_rl.sim.env.LiberoEnv", envs.LiberoSettings)
ENV = Group(
    "env",
    (
        LIBERO,
        _simulator("gymnasium"),
        _simulator(
            "robosuite",
            state=["arm"],
            privileged=["object-state"],
            views={"agentview": "agentview_image", "wrist": "robot0_eye_in_hand_image"},
            progress="reward",
            actions="libero",
            max_steps=200,
            num_envs=4,
        ),
        _simulator(
            "maniskill",
            state=["agent", "extra/tcp_pose"],
            privileged=["extra"],
            views={"agentview": "sensor_data/base_camera/rgb"},
            progress="reward",
            num_envs=4,
        ),
        _simulator("isaac_lab", state=["policy"], num_envs=256),
        _simulator("isaac_gym", state=["obs"], success=None, num_envs=256),
    ),
    default="libero",
)
LIBERO_ONLY = Group("env", (LIBERO,), default="libero")
DRIVER = Group("driver", (), default=None)  # always a class of the user's
AUDIT_SCENE = _scene(commands.AuditSceneSettings)
REHEARSAL_SCENE = _scene(commands.RehearsalSceneSettings)
LISTED_TASKS = _scene(commands.ListedTasksSettings, keys=("tasks",))
# Where these are null, a command fills them in from the policy.
OPEN_ENV_KEYS = ("tasks", "shift", "perturb", "cameras", "image_size", "num_envs")

ALGORITHM = Group(
    "algorithm",
    (
        Choice("grpo", "vla_rl.algorithms.GRPO", algorithms.GRPOSettings),
        Choice("ppo", "vla_rl.algorithms.PPO", algorithms.PPOSettings),
        Choice("off_policy", "vla_rl.algorithms.OffPolicy", algorithms.OffPolicySettings),
        Choice("cqn", "vla_rl.algorithms.CQN", algorithms.CQNSettings),
        Choice("cqn_as", "vla_rl.algorithms.CQN", algorithms.CQNSettings, presets={"sequence": 2}),
        Choice("modem", "vla_rl.algorithms.MoDem", algorithms.MoDemSettings),
        Choice("v_ptr", "vla_rl.algorithms.VPTR", algorithms.VPTRSettings),
        Choice("varl", "vla_rl.algorithms.VARL", algorithms.VARLSettings),
        Choice("distill", "vla_rl.algorithms.Distill", algorithms.DistillSettings),
    ),
    default="grpo",
)

REWARD = Group(
    "reward",
    (
        Choice("success", "vla_rl.rewards.SuccessReward", rewards.ScaledRewardSettings),
        Choice("env", "vla_rl.rewards.EnvReward", rewards.ScaledRewardSettings),
        Choice(
            "stage",  # milestones on the simulator's own progress
            "vla_rl.rewards.MilestoneReward",
            rewards.MilestoneRewardSettings,
            unlisted=("model", "examples", "milestones", "gated"),
        ),
        Choice("milestones", "vla_rl.rewards.MilestoneReward", rewards.MilestoneRewardSettings),
        Choice("shaping", "vla_rl.rewards.ShapedReward", rewards.ProgressRewardSettings),
        Choice("pairs", "vla_rl.rewards.PairReward", rewards.PairRewardSettings),
        Choice(
            "srpo",
            "vla_rl.rewards.SelfReferencedReward",
            rewards.SelfReferencedRewardSettings,
            presets={"model": "srpo"},
            unlisted=("examples",),
        ),
        Choice("text2reward", "vla_rl.rewards.StagedReward", rewards.PlannedRewardSettings),
        Choice("kagi", "vla_rl.rewards.WaypointReward", rewards.PlannedRewardSettings),
        Choice("pebble", "vla_rl.rewards.PreferenceReward", rewards.PreferenceRewardSettings),
    ),
    default="success",
)

CURRICULUM = Group(
    "curriculum",
    (_curriculum("failures"), _curriculum("hardest", temperature=0.5), _curriculum("middling", temperature=0.5)),
    default=None,
)

FITTED_MODEL = Choice("FOLDER", "vla_rl.progress.PairwiseCritic.load", commands.FittedModelSettings)
MODEL = Group(
    "model",
    (
        Choice("libero", "vla_rl.progress.LiberoProgress", models.LiberoProgressSettings),
        Choice("gvl", "vla_rl.progress.GVL", models.GVLSettings),
        Choice("topreward", "vla_rl.progress.TOPReward", models.TOPRewardSettings),
        Choice("vlac", "vla_rl.progress.VLAC", models.VLACSettings),
        Choice("dopamine", "vla_rl.progress.Dopamine", models.DopamineSettings),
        Choice("robometer", "vla_rl.progress.Robometer", models.RobometerSettings),
        Choice("srpo", "vla_rl.progress.LatentDistance", models.LatentDistanceSettings),
        Choice("v_ptr", "vla_rl.progress.VideoValues", models.VideoValuesSettings),
        Choice("preferences", "vla_rl.preferences.PreferenceModel.load", models.PreferenceModelSettings),
        Choice("policy", "vla_rl.progress.PolicyCritic", models.PolicyCriticSettings),
        Choice("counter", "vla_rl.progress.FrameCounter"),
        Choice("constant", "vla_rl.progress.Constant"),
        Choice("truth", "vla_rl.progress.Truth"),
        FITTED_MODEL,
    ),
    default=None,
)

# Which of these applies is known only once the checkpoint is opened.
POLICY_SETTINGS: dict[str, type[Settings]] = {
    "a new mini": policies.MiniSettings,
    "a VLM under a new head": policies.VlmPolicySettings,
    "any pretrained policy": policies.TuningSettings,
    "OpenVLA": policies.OpenVLASettings,
    "SmolVLA, pi0 and pi0.5": lerobot.LeRobotSettings,
    "ws://HOST:PORT": serve.RemoteSettings,
}
