"""Inputs, and what other libraries computed from them in float64.

Masked slots are 0, and the peers add about 1e-8 to their denominators.
"""

import torch


def _tensors(**values):
    return {
        name: torch.tensor(value, dtype=torch.float64) if isinstance(value, list) else value
        for name, value in values.items()
    }


MASK = torch.tensor([[0, 1, 1, 1], [0, 0, 1, 0], [1, 1, 0, 0]])

# From trl 0.19.1, trl.core.
STATISTICS = _tensors(
    values=[[1.54, -0.29, -2.18, 0.57], [-1.08, -1.4, 0.4, 0.84], [-0.72, -0.4, -0.6, 0.18]],
    mean=-0.43666666666666676,
    unbiased_var=0.9711466666666668,
    whitened=[
        [0.0, 0.14882949481943947, -1.769041495240154, 1.0215115326243338],
        [-0.0, -0.0, 0.8490046181745291, 0.0],
        [-0.28751152408300773, 0.03720737370485991, -0.0, 0.0],
    ],
)

# From verl b178a3cd5, agg_loss.
REDUCTIONS = _tensors(
    losses=[[0.86, 1.1, 1.07, 0.12], [0.57, 0.37, 0.89, 1.51], [0.37, 1.46, 0.94, 0.77]],
    token_mean=0.8350000000000001,
    sequence_mean=0.8561111057712963,
    sequence_sum=1.67,
)

# From Model-Optimizer a2fbac7ba, LogitsDistillationLoss.
DISTILLATION = _tensors(
    student_logits=[
        [
            [0.48, 1.47, -2.64, 2.63, -2.97],
            [-1.43, 1.04, -1.91, 1.35, 2.09],
            [0.31, -1.5, -1.45, 0.17, -3.49],
            [2.08, 1.59, 0.42, 0.27, -0.07],
        ],
        [
            [0.92, 2.23, 0.74, -0.37, -0.03],
            [-0.4, -3.31, 1.83, 2.31, -0.17],
            [-3.92, 0.44, -2.08, 1.95, -0.15],
            [1.73, 1.99, 0.23, 0.29, 2.15],
        ],
        [
            [-1.53, 2.65, 0.12, -2.0, 1.78],
            [2.35, -0.79, 0.89, 1.08, 0.56],
            [-1.03, -2.93, -0.95, 0.57, -2.64],
            [1.78, 2.24, 1.21, -1.85, -2.63],
        ],
    ],
    teacher_logits=[
        [
            [0.84, 0.69, -0.7, -2.42, -2.13],
            [3.09, -1.29, 5.14, -0.88, 5.43],
            [-2.93, 0.87, -0.46, 4.31, -1.98],
            [1.45, 2.21, 1.71, -1.26, -1.2],
        ],
        [
            [1.72, 2.78, -0.23, 3.11, 0.8],
            [-1.35, 3.32, -1.21, 0.39, 1.5],
            [-0.66, 2.85, 1.52, 0.43, -0.96],
            [-0.52, 1.21, -3.09, -0.22, 2.03],
        ],
        [
            [1.57, -4.11, -1.34, -0.8, 1.79],
            [-3.93, 2.97, -0.4, -3.36, 2.77],
            [-6.09, -1.2, 0.23, 0.06, 1.71],
            [1.82, -2.22, -1.25, 0.27, -0.84],
        ],
    ],
    temperature=2.0,
    per_token=[
        [0.0, 3.3460862130692948, 1.9978941136482051, 0.4482697480276085],
        [0.0, 0.0, 1.936931321000591, 0.0],
        [3.2512034509135246, 4.281454945336022, 0.0, 0.0],
    ],
)

# From verl b178a3cd5, core_algos (dual clipping off).
PPO = _tensors(
    rewards=[[-0.0, 1.55, -0.43, -0.53], [-0.0, 0.0, 0.35, 0.0], [-0.13, 1.01, 0.0, -0.0]],
    old_values=[
        [-0.5, 1.93, -1.58, -0.59],
        [-0.18, 0.35, -0.9, -0.65],
        [-0.07, -2.26, 0.84, -1.26],
    ],
    values=[[-0.36, 2.25, -1.21, -0.65], [-0.03, 1.04, -0.18, -0.3], [-0.15, -1.76, 1.38, -1.66]],
    old_logprobs=[
        [-0.45, -0.17, -1.23, -1.41],
        [-1.56, -0.42, -0.49, -0.37],
        [-0.84, -0.5, -0.15, -0.66],
    ],
    logprobs=[
        [-0.21, -0.19, -1.28, -1.24],
        [-1.77, -0.25, 0.13, -1.0],
        [-0.73, -0.34, -0.08, -0.36],
    ],
    gamma=0.99,
    lam=0.95,
    clip_range=0.2,
    returns=[
        [-0.0, 0.5711013650000001, -0.95767, -0.53],
        [0.0, 0.0, 0.35, -0.0],
        [0.708035, 1.0099999999999998, 0.0, -0.0],
    ],
    whitened_advantages=[
        [-0.0, -1.401566327246826, -0.09736867352965158, -0.4675376957509455],
        [0.0, 0.0, 0.3158121814445442, -0.0],
        [0.005128379099528009, 1.6455321410536943, -0.0, -0.0],
    ],
    policy_loss=-0.04919017836644755,
    value_loss=1.1895906097274882,
)

# From trl 0.19.1, KTOTrainer.kto_loss.
KTO = _tensors(
    policy_logprobs=[-2.83, -8.68, -12.68, -7.35, -6.29],
    reference_logprobs=[-12.59, -8.55, -5.61, -3.28, -3.44],
    desirable=[True, True, True, False, False],
    mismatched_policy_logprobs=[-4.67, -0.51, -3.71, -4.99, -0.13],
    mismatched_reference_logprobs=[-4.86, -1.69, -4.74, -6.6, -3.67],
    beta=0.1,
    desirable_weight=1.0,
    undesirable_weight=1.33,
    kl_baseline=1.51,
    per_example=[
        0.3047033306524346,
        0.5409083518223816,
        0.7022426277306183,
        0.4841337619050248,
        0.5222836860969476,
    ],
)

# From trl 1.14.2, GRPOTrainer, with beta 0.2 and use_bias_correction_kl=False.
GRPO = _tensors(
    rewards=[[1.0, 0.25], [0.5, 2.0]],
    mask=[[1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 1, 1]],
    logprobs=[[-1.0, -2.0, -0.5], [-3.0, 0, 0], [-0.2, -1.5, 0], [-2.5, -0.1, -1.2]],
    old=[[-1.5, -1.9, -0.4], [-2.5, 0, 0], [-0.6, -1.4, 0], [-2.0, -0.15, -1.25]],
    reference=[[-1.2, -2.6, -0.3], [-2.0, 0, 0], [-0.9, -1.0, 0], [-2.4, -0.6, -1.0]],
    advantages=[0.7069734729900489, -0.7069734729900489, -0.707040120804682, 0.707040120804682],
    token_mean=-0.16732676009656874,  # Its loss_type "dapo".
    sequence_mean=0.06619402005382902,  # Its loss_type "grpo".
)

# From trl 1.14.2 in float32, on the tiny saved models with beta 0.3. DPOTrainer's policy is "llama"
# and its reference "teacher", with loss_type ["sigmoid", "sft"] weighted 1 and 0.5.
DPO_STEP = {
    "loss/train/dpo": 1.4851059913635254,
    "loss/train/total": 4.515436172485352,
    "preference/reward_chosen": -0.2354324609041214,
    "preference/reward_rejected": 0.9801191687583923,
    "preference/margin": -1.2155516147613525,
    "preference/accuracy": 0.0,
}
# KTOTrainer has the two the other way round, and weighs the two kinds 2 and 1.5.
KTO_STEP = {
    "loss/train/total": 0.7611990571022034,
    "preference/kl_baseline": 2.31217098236084,
    "preference/reward_chosen": 1.624961018562317,
    "preference/reward_rejected": 1.2605758905410767,
}
