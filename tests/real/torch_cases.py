"""PyTorch functions, modules and models of public libraries, chosen for being useful. Nothing here knows restride."""

import pkgutil

import torch

from tests.real.case import fusible, made_with, mixed
from tests.support import torch_differential

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Data:
    """Random tensors of the kinds that users hold, at one size. Activations need gradients, and images do not."""

    def __init__(self, size, seed):
        self.rows, self.columns = size
        self.cells = self.rows * self.columns
        self.generator = torch.Generator().manual_seed(seed)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator)

    def activations(self, *shape):
        return torch.randn(shape, generator=self.generator).requires_grad_()

    def integers(self, below, *shape, dtype=torch.int64):
        return torch.randint(below, shape, generator=self.generator, dtype=dtype)

    def photo(self):
        return self.integers(256, 3, self.rows, self.columns, dtype=torch.uint8)

    def image(self):
        return self.uniform(3, self.rows, self.columns)

    def batch(self):
        return self.uniform(2, 3, self.rows, self.columns).requires_grad_()

    def features(self):
        return self.activations(1, 4, self.rows, self.columns)

    def features_last(self):
        return self.activations(1, self.rows, self.columns, 4)

    def channels_last(self):
        return self.features().detach().contiguous(memory_format=torch.channels_last).requires_grad_()

    def tokens(self):
        return self.activations(2, self.cells // 8, 16)

    def heads(self):
        return self.activations(1, self.cells // 8, 2, 16).detach().transpose(1, 2).requires_grad_()

    def angles(self, width=16):
        return self.uniform(1, self.cells // 8, width)

    def labels(self, classes=4):
        return self.integers(classes, 1, 1, self.rows, self.columns)

    def boxes(self, count=None):
        corners = self.uniform(count or self.cells // 4, 2) * 100
        return torch.cat([corners, corners + 1 + self.uniform(len(corners), 2) * 50], 1)


def _pipeline(compose):
    from torchvision.transforms import v2

    return compose([v2.CenterCrop(14), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])


def _llama(model):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = pkgutil.resolve_name("transformers:LlamaConfig")
    return model(config(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)).eval()


def _resnet(model):
    block = pkgutil.resolve_name("timm.models.resnet:BasicBlock")
    return model(block, (1, 1, 1, 1), channels=(8, 8, 8, 8), num_classes=5)


V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
TORCHVISION = [
    fusible(f"{V2}:Normalize", lambda d: [d.image()], build=made_with(MEAN, STD)),
    fusible(f"{V2}:Compose", lambda d: [d.photo()], build=_pipeline),
    mixed(f"{V2}:RandomHorizontalFlip", lambda d: [d.photo()], build=made_with()),
    mixed(f"{V2}:RandomCrop", lambda d: [d.photo()], build=made_with(12, padding=2)),
    mixed(f"{V2}:MixUp", lambda d: [d.batch(), d.integers(5, 2)], build=made_with(num_classes=5)),
    fusible(f"{V2}.functional:to_dtype", lambda d: [d.photo()], scale=True),
    fusible(f"{V2}.functional:horizontal_flip", lambda d: [d.photo()]),
    fusible(f"{V2}.functional:pad", lambda d: [d.image(), [1, 2, 3, 4]], padding_mode="reflect"),
    fusible(f"{V2}.functional:crop", lambda d: [d.photo(), -2, 3, d.rows, d.columns]),
    fusible(f"{V2}.functional:five_crop", lambda d: [d.photo(), [8, 8]]),
    fusible(f"{V2}.functional:erase", lambda d: [d.image(), 2, 3, 5, 6, d.uniform(3, 1, 1)], inplace=True),
    fusible(f"{V2}.functional:rgb_to_grayscale", lambda d: [d.image()], rounds=True),
    fusible(f"{V2}.functional:adjust_brightness", lambda d: [d.photo(), 1.3]),
    fusible(f"{V2}.functional:adjust_contrast", lambda d: [d.image(), 1.3], rounds=True),
    fusible(f"{V2}.functional:solarize", lambda d: [d.photo(), 128]),
    fusible(f"{V2}.functional:posterize", lambda d: [d.photo(), 3]),
    fusible(f"{V2}.functional:permute_channels", lambda d: [d.photo(), [2, 1, 0]]),
    mixed(f"{V2}.functional:resize", lambda d: [d.image(), [12, 12]], rounds=True),
    mixed(f"{V2}.functional:gaussian_blur", lambda d: [d.image(), [3, 3]], rounds=True),
    mixed(f"{V1}.functional:normalize", lambda d: [d.image(), MEAN, STD]),
    fusible("torchvision.ops:box_convert", lambda d: [d.boxes(), "xyxy", "cxcywh"]),
    fusible("torchvision.ops:box_iou", lambda d: [d.boxes(), d.boxes(5)]),
    fusible("torchvision.ops:clip_boxes_to_image", lambda d: [d.boxes(), (80, 90)]),
    fusible("torchvision.ops:FrozenBatchNorm2d", lambda d: [d.channels_last()], build=made_with(4), rounds=True),
    fusible("torchvision.utils:make_grid", lambda d: [d.batch().detach()]),
    fusible("torchvision.models.shufflenetv2:channel_shuffle", lambda d: [d.features(), 2]),
    fusible("torchvision.models.swin_transformer:_patch_merging_pad", lambda d: [d.features_last()]),
]

TIMM = [
    fusible("timm.models.swin_transformer:window_partition", lambda d: [d.features_last(), (4, 4)]),
    fusible(
        "timm.models.swin_transformer:window_reverse",
        lambda d: [d.activations(d.cells // 16, 4, 4, 4), (4, 4), d.rows, d.columns],
    ),
    mixed("timm.models.swin_transformer:PatchMerging", lambda d: [d.features_last()], build=made_with(4), rounds=True),
    fusible("timm.layers:SpaceToDepth", lambda d: [d.features()], build=made_with()),
    fusible("timm.layers:DepthToSpace", lambda d: [d.features()], build=made_with(2)),
    fusible("timm.layers:pad_same", lambda d: [d.channels_last(), (3, 3), (2, 2)]),
    fusible("timm.layers.pool2d_same:MaxPool2dSame", lambda d: [d.features()], build=made_with(3, 2)),
    fusible("timm.layers:AvgPool2dSame", lambda d: [d.features()], build=made_with(3, 2), rounds=True),
    fusible("timm.layers:apply_rot_embed_cat", lambda d: [d.heads(), d.angles(32)]),
    fusible("timm.layers:hard_swish", lambda d: [d.features()]),
    fusible(
        "timm.layers:SelectAdaptivePool2d", lambda d: [d.features()], build=made_with(pool_type="avgmax"), rounds=True
    ),
    mixed("timm.layers.grn:GlobalResponseNorm", lambda d: [d.features_last()], build=made_with(4), rounds=True),
    mixed("timm.layers:DropPath", lambda d: [d.tokens()], build=made_with(0.5)),
    mixed("timm.layers:SEModule", lambda d: [d.features()], build=made_with(4), rounds=True),
    mixed("timm.data.mixup:mixup_target", lambda d: [d.integers(16, d.cells // 16), 16, 0.3, 0.1]),
]

LLAMA = "transformers.models.llama.modeling_llama"
TRANSFORMERS = [
    fusible(f"{LLAMA}:rotate_half", lambda d: [d.heads()]),
    fusible(f"{LLAMA}:apply_rotary_pos_emb", lambda d: [d.heads(), d.heads(), d.angles(), d.angles()]),
    fusible(f"{LLAMA}:repeat_kv", lambda d: [d.heads(), 3]),
    fusible(f"{LLAMA}:LlamaRMSNorm", lambda d: [d.tokens()], build=made_with(16), rounds=True),
    fusible("transformers.models.gptj.modeling_gptj:rotate_every_two", lambda d: [d.heads()]),
    fusible(
        "transformers.models.bart.modeling_bart:shift_tokens_right",
        lambda d: [d.integers(200, d.rows, d.columns) - 100, 1, 2],
    ),
    fusible("transformers.activations:NewGELUActivation", lambda d: [d.tokens()], build=made_with(), rounds=True),
    fusible("transformers.activations:QuickGELUActivation", lambda d: [d.tokens()], build=made_with(), rounds=True),
    fusible("transformers.image_transforms:center_to_corners_format", lambda d: [d.boxes()]),
]

KORNIA = [
    fusible("kornia.color:rgb_to_bgr", lambda d: [d.batch()]),
    fusible("kornia.color:rgb_to_ycbcr", lambda d: [d.batch()], rounds=True),
    fusible("kornia.color:rgb_to_grayscale", lambda d: [d.batch()], rounds=True),
    fusible("kornia.color:rgb_to_hsv", lambda d: [d.image()]),
    fusible("kornia.color:rgb_to_linear_rgb", lambda d: [d.batch()], rounds=True),
    fusible("kornia.enhance:normalize", lambda d: [d.batch(), torch.tensor(MEAN), torch.tensor(STD)]),
    fusible("kornia.enhance:normalize_min_max", lambda d: [d.batch()]),
    fusible("kornia.enhance:adjust_brightness", lambda d: [d.batch(), 0.2]),
    fusible("kornia.geometry:hflip", lambda d: [d.batch()]),
    fusible("kornia.geometry:convert_points_from_homogeneous", lambda d: [d.activations(d.cells, 3)]),
    fusible("kornia.contrib:extract_tensor_patches", lambda d: [d.batch(), 4, 2]),
    fusible("kornia.losses:total_variation", lambda d: [d.batch()], rounds=True),
    mixed("kornia.filters:sobel", lambda d: [d.batch()], rounds=True),
]

MONAI = [
    mixed("monai.networks.utils:one_hot", lambda d: [d.labels(), 4]),
    fusible("monai.networks.utils:pixelshuffle", lambda d: [d.features(), 2, 2]),
    fusible("monai.networks.utils:pixelunshuffle", lambda d: [d.features(), 2, 2]),
    fusible("monai.networks.nets.swin_unetr:window_partition", lambda d: [d.features_last(), (4, 4)]),
    fusible("monai.networks.blocks:MaxAvgPool", lambda d: [d.features()], build=made_with(2, 2), rounds=True),
    fusible("monai.networks.blocks:Swish", lambda d: [d.features()], build=made_with(), rounds=True),
    fusible(
        "monai.losses:DiceLoss",
        lambda d: [d.features(), d.features().detach() > 0],
        build=made_with(sigmoid=True),
        rounds=True,
    ),
    mixed("monai.transforms:ScaleIntensityRange", lambda d: [d.image()], build=made_with(0.1, 0.9, 0, 1, clip=True)),
]

EINOPS = [
    fusible("einops:rearrange", lambda d: [d.batch(), "b c (h p) (w q) -> b (h w) (p q c)"], p=4, q=4),
    fusible("einops:repeat", lambda d: [d.heads(), "b h n d -> b (h 2) n d"]),
    fusible("einops:reduce", lambda d: [d.features(), "b c (h 2) (w 2) -> b c h w", "max"]),
    fusible("einops:pack", lambda d: [[d.activations(2, 16), d.tokens()], "b * c"]),
    fusible("einops.layers.torch:Rearrange", lambda d: [d.features()], build=made_with("b c h w -> b (h w) c")),
    fusible("einops.layers.torch:Reduce", lambda d: [d.tokens()], build=made_with("b n c -> b c", "mean"), rounds=True),
]

_SWIN = made_with([4, 4], 8, [2, 1], [2, 2], [4, 4], num_classes=5, stochastic_depth_prob=0.2)
MODELS = [
    mixed("torchvision.models:SwinTransformer", lambda d: [d.batch()], build=_SWIN, rounds=True),
    mixed("timm.models:ResNet", lambda d: [d.activations(4, 3, 2 * d.rows, 2 * d.columns)], build=_resnet, rounds=True),
    mixed(f"{LLAMA}:LlamaForCausalLM", lambda d: [d.integers(50, d.rows // 8, d.columns)], build=_llama, rounds=True),
]

CASES = [*TORCHVISION, *TIMM, *TRANSFORMERS, *KORNIA, *MONAI, *EINOPS, *MODELS]
FUSE_OPTIONS = {"semantics": "torch"}


def load(case):
    """A module has the same random weights each time."""
    function = case.load()
    if isinstance(function, torch.nn.Module):
        torch.manual_seed(0)
        with torch.no_grad():
            for parameter in function.parameters():
                parameter.normal_(std=0.3)
    return function


def arguments(case, size, seed):
    return case.arguments(Data(size, seed))


def check(case, fuse, sizes, layouts=True):
    """Compares `fuse(function)` with the function, over one call at each of `sizes`."""
    torch_differential.compare(
        fuse,
        lambda: load(case),
        lambda seed: arguments(case, sizes[seed], seed),
        range(len(sizes)),
        options=case.options,
        rounds=case.rounds,
        layouts=layouts,
    )
