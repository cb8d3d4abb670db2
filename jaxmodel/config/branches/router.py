"""The config of the router of a mixture of experts."""

from typing import Any, Literal, Self

from jaxmodel.config.base import Config
from jaxmodel.config.fields import Bias, ForTraining, NonNegative, Positive, Rate, Size
from jaxmodel.support.errors import require


class RouterConfig(Config):
    """How tokens choose experts, and how the load is kept even.

    Attributes:
        score: "softmax" ranks the logits and takes a softmax over the chosen ones.
            "pre_softmax" ranks and gates by a softmax over all experts, and "sigmoid" by each
            logit's sigmoid. "sparsemixer" is Phi's: it takes the best remaining logit, and gates
            it by a softmax over those within a relative `2 * sparsemixer_eps` of it. Training
            samples among them.
        normalize: Divide a token's gates by their sum. Unset, this follows Megatron: true for
            "sigmoid" with `top_k` above 1.
        scale: A factor on the gates, applied last.
        bias: A trained bias in the router's linear layer, as in BlackMamba.
        expert_bias: An untrained bias on the ranking alone, moved by `expert_bias_rate` at each
            optimiser step towards an even load.
        groups: With `top_groups`, a token chooses within its best groups of experts.
        group_best: A group is worth the sum of its best this many scores: 1 in DeepSeek-V2, 2 in
            DeepSeek-V3, and by default `top_k // top_groups`, as in Megatron.
        balance: "sinkhorn" changes the choice in training only, where it balances
            `exp(sinkhorn_sharpness * logits)`. The two losses are weighted by `balance_weight`.
        group_weight: Of DeepSeek-V2's device-level loss, which evens the load of the groups.
        traffic_weight: Of its communication loss, which evens how many tokens reach each group.
        jitter: In training, the router's input is multiplied by U(1 - jitter, 1 + jitter).
        capacity_factor: If set, an expert drops what exceeds this multiple of the even share.
            Inference on a cache, and so generation, drops nothing.
        micro_batch: Balance loss, capacity and Sinkhorn see this many consecutive sequences at
            a time, on any mesh. It is Megatron's `--micro-batch-size`.
    """

    top_k: Size = 2
    score: Literal["softmax", "pre_softmax", "sigmoid", "sparsemixer"] = "softmax"
    sparsemixer_eps: NonNegative = 0.01
    normalize: bool | None = None
    scale: Positive = 1.0
    bias: Bias = False
    expert_bias: Bias = False
    expert_bias_rate: ForTraining[NonNegative] = 1e-3
    groups: Size | None = None
    top_groups: Size | None = None
    group_best: Size | None = None
    balance: ForTraining[Literal["aux_loss", "seq_aux_loss", "sinkhorn", "none"]] = "aux_loss"
    balance_weight: ForTraining[NonNegative] = 0.0
    group_weight: ForTraining[NonNegative] = 0.0
    traffic_weight: ForTraining[NonNegative] = 0.0
    z_weight: ForTraining[NonNegative] = 0.0
    sinkhorn_sharpness: ForTraining[Positive] = 1.0
    jitter: ForTraining[Rate] = 0.0
    capacity_factor: Positive | None = None
    drop_policy: ForTraining[Literal["probs", "position"]] = "probs"
    micro_batch: ForTraining[Size] = 1

    def _validate(self) -> None:
        require(
            (self.groups is None) == (self.top_groups is None),
            f"groups ({self.groups}) and top_groups ({self.top_groups}) must be set together",
        )
        require(
            not (self.expert_bias and self.score == "softmax"),
            "expert_bias needs score = 'sigmoid' or 'pre_softmax', not 'softmax'",
        )
        require(
            not (self.top_k == 1 and self.score == "softmax"),
            "top_k = 1 with score = 'softmax' makes every gate 1; use 'pre_softmax' or 'sigmoid'",
        )
        require(
            self.balance in ("aux_loss", "seq_aux_loss") or not self.balance_weight,
            f"balance = {self.balance!r} has no loss, so balance_weight ({self.balance_weight}) "
            "must be 0",
        )
        for name in ("group_best", "group_weight", "traffic_weight"):
            require(self.groups or not getattr(self, name), f"{name} needs groups")
        if self.score == "sparsemixer":
            for name in ("normalize", "groups", "expert_bias"):
                require(not getattr(self, name), f"score = 'sparsemixer' cannot go with {name}")
            require(self.balance != "sinkhorn", "score = 'sparsemixer' cannot go with 'sinkhorn'")
        if self.balance == "sinkhorn":
            for name in ("capacity_factor", "groups", "expert_bias"):
                require(not getattr(self, name), f"balance = 'sinkhorn' cannot go with {name}")

    @property
    def ranked_per_group(self) -> int:
        """`group_best`, or what it follows from."""
        return self.group_best or self.top_k // (self.top_groups or 1)

    def resolve(self, experts: int) -> Self:
        """This config checked against the number of experts, with `normalize` decided."""
        k = self.top_k
        require(k <= experts, f"top_k ({k}) must be at most the number of experts ({experts})")
        if self.groups and self.top_groups:
            groups, kept = self.groups, self.top_groups
            require(experts % groups == 0, f"groups ({groups}) must divide experts ({experts})")
            require(kept <= groups, f"top_groups ({kept}) must be at most groups ({groups})")
            reach = kept * experts // groups
            require(
                (1 if self.group_best else kept) <= k <= reach,
                f"top_k ({k}) must be from top_groups ({kept}) to the {reach} experts they hold",
            )
            require(
                self.ranked_per_group <= experts // groups,
                f"group_best ({self.group_best}) must be at most a group's {experts // groups}",
            )
        if self.normalize is not None:
            return self
        return self.replace(normalize=self.score == "sigmoid" and k > 1)

    def function_fields(self) -> dict[str, Any]:
        fields = super().function_fields()
        if self.capacity_factor:  # These two then decide what a full pass drops.
            fields |= {"drop_policy": self.drop_policy, "micro_batch": self.micro_batch}
        if self.groups == self.top_groups:
            fields |= {"groups": None, "top_groups": None}
            del fields["group_best"]
        else:
            fields["group_best"] = self.ranked_per_group
        if self.score != "sparsemixer":
            del fields["sparsemixer_eps"]
        if self.score == "softmax" and not fields["groups"]:
            fields |= {"score": "pre_softmax", "normalize": True}
        return fields
