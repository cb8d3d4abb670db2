"""The config of the mixture of experts."""

from typing import Annotated, ClassVar, Literal, Self

from jaxmodel.config.branches.base import BranchConfig
from jaxmodel.config.branches.mlp import MLPConfig
from jaxmodel.config.branches.router import RouterConfig
from jaxmodel.config.branches.shard import Shard
from jaxmodel.config.fields import Bias, ForSpeed, Rewrite, Size
from jaxmodel.config.mesh import RULES, MeshConfig, Rules
from jaxmodel.config.specs import ZEROS, Experts, WeightTable
from jaxmodel.support.errors import require

GroupedImplementation = Literal["auto", "reference", "xla", "megablox"]


class MoEConfig(BranchConfig):
    """A mixture of experts.

    Attributes:
        expert: The shape of each expert.
        shared: An MLP that every token passes through, added to the experts' result.
        shared_gate: Multiply the shared MLP by the sigmoid of a learned projection.
        latent: If set, the routed experts work at this width, between two projections that they
            share, as in Nemotron 3. The router and the shared MLP read the full width.
        latent_bias: Biases on those two projections.
        placement: How experts are sharded; it never changes the result. "tp_extend_ep" spreads
            whole experts over (ep, tp), "cut" spreads them over ep and shards each one's width
            over tp, and "auto" takes the first where its rules allow.
        implementation: The experts' grouped matmul. "xla" and "reference" run anywhere, and
            "megablox" on a TPU. "auto" chooses by platform.
    """

    kind: ClassVar[str] = "moe"
    experts: Size = 8
    expert: MLPConfig = MLPConfig()
    router: RouterConfig = RouterConfig()
    shared: Annotated[MLPConfig | None, Rewrite.SWITCH_ON] = None
    shared_gate: bool = False
    latent: Size | None = None
    latent_bias: Bias = False
    placement: ForSpeed[Literal["auto", "tp_extend_ep", "cut"]] = "auto"
    implementation: ForSpeed[GroupedImplementation] = "auto"

    def _validate(self) -> None:
        self.router.resolve(self.experts)
        require(self.shared or not self.shared_gate, "shared_gate needs a shared MLP")
        require(self.latent or not self.latent_bias, "latent_bias needs latent")
        require(
            self.placement != "tp_extend_ep" or self.router.capacity_factor is None,
            f"placement = 'tp_extend_ep' allows no capacity_factor ({self.router.capacity_factor})",
        )
        for mlp in (self.expert, self.shared):
            require(
                mlp is None or mlp.input_scale == mlp.output_scale == 1,
                "set input_scale and output_scale on the mixture, not on its MLPs",
            )

    def resolve(self, hidden_size: int) -> Self:
        return self.replace(
            expert=self.expert.resolve(hidden_size),
            shared=self.shared and self.shared.resolve(hidden_size),
            router=self.router.resolve(self.experts),
        )

    def declare_weights(self, table: WeightTable) -> None:
        choices = {"choices": self.experts}
        table.linear("router", table.embed, choices, self.router.bias, float32=True, routes=True)
        if self.router.expert_bias:
            table.vector("expert_bias", choices, ZEROS, float32=True, trainable=False)
        # The experts' narrow axis is an "embed" too, so that fsdp shards it.
        experts, embed = Experts(self.experts, self.router.top_k), table.embed
        if self.latent:
            embed = {"embed": self.latent}
            table.linear("latent_down", table.embed, {"latent": self.latent}, self.latent_bias)
            table.linear("latent_up", {"latent": self.latent}, table.embed, self.latent_bias)
        self.expert.declare_weights(table, "experts_", experts, embed)
        if self.shared:
            self.shared.declare_weights(table, "shared_")
        if self.shared_gate:
            table.linear("shared_router", table.embed, {"choices": 1}, routes=True)

    @property
    def mixes_tokens(self) -> bool:
        return False

    def mixing_flops(self, seq_len: int) -> float:
        return 0

    def extends_ep(self, mesh: MeshConfig) -> bool:
        """Whether whole experts are spread over (ep, tp), and not each sharded over tp."""
        if self.placement == "auto":
            return self.experts % (mesh.tp * mesh.ep) == 0 and self.router.capacity_factor is None
        return self.placement == "tp_extend_ep"

    def axis_rules(self, mesh: MeshConfig) -> Rules:
        if self.extends_ep(mesh):
            return RULES
        return {**RULES, "experts": ("ep",), "expert_mlp": ("tp",)}

    def check_mesh(self, mesh: MeshConfig) -> None:
        if self.extends_ep(mesh):
            mesh.require_divides(["tp", "ep"], self.experts, "experts")
        else:
            mesh.require_divides(["ep"], self.experts, "experts")
            mesh.require_divides(["tp"], self.expert.width, "channels of an expert")

    def local(self, shard: Shard) -> Self:
        """`experts` stays, since every rank routes among them all."""
        expert = self.expert.local(shard, "expert_mlp")
        if expert == self.expert:
            shard.spread("experts", self.experts)
        return self.replace(expert=expert, shared=self.shared and self.shared.local(shard))

    def summary(self) -> str:
        shared = f", shared {self.shared.width}" if self.shared else ""
        chosen = f"top {self.router.top_k} of {self.experts} by {self.router.score}"
        latent = f", latent {self.latent}" if self.latent else ""
        return f"{chosen}, {self.expert.summary()}{latent}{shared}"
