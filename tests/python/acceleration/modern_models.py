"""Models in wide use, at tiny sizes and with random weights.

Each entry of `ZOO` returns a model and its positional and keyword arguments. Those named after YOLO
and SpeechBrain imitate the blocks of these packages.
"""

import torch
from torch import nn
from torch.nn import functional as F

ZOO = {}


def entry(build):
    ZOO[build.__name__] = build
    return build


def ids(*shape):
    return torch.randint(3, 100, shape)


ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
LLM = dict(
    ENCODER,
    vocab_size=128,
    num_key_value_heads=1,
    head_dim=16,
    max_position_embeddings=64,
    use_cache=False,
)


@entry
def vit_timm():
    from timm.models.vision_transformer import VisionTransformer

    return (
        VisionTransformer(
            img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2, num_classes=10
        ),
        (torch.randn(2, 3, 32, 32),),
        {},
    )


@entry
def vit_hf():
    from transformers import ViTConfig, ViTModel

    return (
        ViTModel(ViTConfig(image_size=32, patch_size=8, **ENCODER)),
        (torch.randn(2, 3, 32, 32),),
        {},
    )


@entry
def convnext_timm():
    import timm

    return (
        timm.create_model("convnext_atto", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)),
        (torch.randn(2, 3, 64, 64),),
        {},
    )


@entry
def convnextv2_timm():
    import timm

    return (
        timm.create_model("convnextv2_atto", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)),
        (torch.randn(2, 3, 64, 64),),
        {},
    )


@entry
def convnext_tv():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return (
        ConvNeXt([CNBlockConfig(16, 32, 1), CNBlockConfig(32, None, 1)], num_classes=10),
        (torch.randn(2, 3, 32, 32),),
        {},
    )


@entry
def swin_tv():
    from torchvision.models.swin_transformer import SwinTransformer

    return (
        SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4], num_classes=10),
        (torch.randn(2, 3, 32, 32),),
        {},
    )


@entry
def swinunetr():
    from monai.networks.nets import SwinUNETR

    return (
        SwinUNETR(in_channels=1, out_channels=2, feature_size=12, spatial_dims=3),
        (torch.randn(1, 1, 64, 32, 32),),
        {},
    )


def _mednext(**options):
    from monai.networks.nets import MedNeXt

    return (
        MedNeXt(
            spatial_dims=3,
            init_filters=4,
            in_channels=1,
            out_channels=2,
            kernel_size=3,
            blocks_down=(1, 1),
            blocks_bottleneck=1,
            blocks_up=(1, 1),
            use_residual_connection=True,
            **options,
        ),
        (torch.randn(2, 1, 16, 16, 16),),
        {},
    )


@entry
def mednext():
    return _mednext()


@entry
def mednext_grn():
    return _mednext(global_resp_norm=True)


@entry
def nnunet_resenc():
    from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet

    return (
        ResidualEncoderUNet(
            1,
            3,
            (8, 16, 32),
            nn.Conv3d,
            3,
            (1, 2, 2),
            (1, 2, 2),
            2,
            (1, 1),
            conv_bias=True,
            norm_op=nn.InstanceNorm3d,
            norm_op_kwargs={"eps": 1e-5, "affine": True},
            nonlin=nn.LeakyReLU,
            nonlin_kwargs={"inplace": True},
        ),
        (torch.randn(2, 1, 16, 16, 16),),
        {},
    )


@entry
def fasterrcnn_frozenbn():
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None
    )  # FrozenBatchNorm2d by default
    model = FasterRCNN(
        backbone,
        num_classes=3,
        min_size=64,
        max_size=64,
        rpn_post_nms_top_n_test=8,
        box_score_thresh=0.0,
    )
    return model.eval(), ([torch.rand(3, 64, 64)],), {}


class YoloConv(nn.Module):
    default_act = nn.SiLU()  # one instance, shared by all

    def __init__(self, a, b, k=1, s=1):
        super().__init__()
        self.conv = nn.Conv2d(a, b, k, s, k // 2, bias=False)
        self.bn = nn.BatchNorm2d(b, eps=1e-3, momentum=0.03)
        self.act = self.default_act

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class YoloBottleneck(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.cv1, self.cv2, self.add = YoloConv(c, c, 3), YoloConv(c, c, 3), True

    def forward(self, x):
        return x + self.cv2(self.cv1(x)) if self.add else self.cv2(self.cv1(x))


class YoloC2f(nn.Module):
    def __init__(self, c, n=2):
        super().__init__()
        self.cv1, self.cv2 = YoloConv(c, c), YoloConv((2 + n) * c // 2, c)
        self.m = nn.ModuleList(YoloBottleneck(c // 2) for _ in range(n))

    def forward(self, x):
        y = list(self.cv1(x).chunk(2, 1))
        y.extend(m(y[-1]) for m in self.m)
        return self.cv2(torch.cat(y, 1))


@entry
def yolo_c2f():
    return nn.Sequential(YoloConv(3, 16, 3, 2), YoloC2f(16)), (torch.randn(2, 3, 32, 32),), {}


@entry
def bert():
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(vocab_size=128, **ENCODER)), (ids(2, 8),), {}


@entry
def gpt2():
    from transformers import GPT2Config, GPT2Model

    return (
        GPT2Model(
            GPT2Config(
                vocab_size=128,
                n_embd=32,
                n_layer=2,
                n_head=2,
                bos_token_id=1,
                eos_token_id=2,
                use_cache=False,
            )
        ),
        (ids(2, 8),),
        {},
    )


@entry
def llama():
    from transformers import LlamaConfig, LlamaModel

    return LlamaModel(LlamaConfig(**LLM)), (ids(2, 8),), {}


@entry
def qwen3():
    from transformers import Qwen3Config, Qwen3Model

    return Qwen3Model(Qwen3Config(**LLM)), (ids(2, 8),), {}


@entry
def dac():
    from transformers import DacConfig, DacModel

    model = DacModel(
        DacConfig(
            encoder_hidden_size=4,
            downsampling_ratios=[2, 2],
            decoder_hidden_size=16,
            n_codebooks=2,
            codebook_size=16,
            codebook_dim=4,
        )
    )
    model.apply_weight_norm()
    return model, (torch.randn(2, 1, 256),), {}


def _encodec(**options):
    from transformers import EncodecConfig, EncodecModel

    return (
        EncodecModel(
            EncodecConfig(
                hidden_size=16,
                num_filters=4,
                upsampling_ratios=[4, 2],
                num_lstm_layers=1,
                codebook_size=16,
                sampling_rate=800,
                target_bandwidths=[1.0],
                **options,
            )
        ),
        (torch.randn(2, 1, 256),),
        {},
    )


@entry
def encodec():
    return _encodec()


@entry
def encodec_groupnorm():
    return _encodec(norm_type="time_group_norm", use_causal_conv=False)


@entry
def oobleck_vae():
    from diffusers import AutoencoderOobleck

    return (
        AutoencoderOobleck(
            encoder_hidden_size=8,
            downsampling_ratios=[2, 2],
            channel_multiples=[1, 2],
            decoder_channels=8,
            decoder_input_channels=4,
        ),
        (torch.randn(2, 2, 256),),
        {},
    )


class SbBatchNorm1d(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.norm = nn.BatchNorm1d(c)

    def forward(self, x):  # (B, T, C)
        x = x.transpose(-1, 1)
        x_n = self.norm(x)
        return x_n.transpose(1, -1)


class MaskedInstanceNorm(nn.Module):
    def forward(self, x, mask):  # statistics over the valid frames alone
        n = mask.sum(1, keepdim=True)
        mean = (x * mask).sum(1, keepdim=True) / n
        var = ((x - mean) * mask).square().sum(1, keepdim=True) / n
        return (x - mean) * torch.rsqrt(var + 1e-5) * mask


class PaddedSpeech(nn.Module):
    def __init__(self, c=16):
        super().__init__()
        self.input_norm = MaskedInstanceNorm()
        self.conv1, self.conv2, self.conv3 = (nn.Conv1d(c, c, 3, padding=1) for _ in range(3))
        self.bn1, self.bn2, self.bn3, self.ln = (
            nn.BatchNorm1d(c),
            SbBatchNorm1d(c),
            nn.BatchNorm1d(c),
            nn.LayerNorm(c),
        )

    def forward(self, x, lengths):
        mask = (
            (torch.arange(x.shape[1], device=x.device) < lengths[:, None]).unsqueeze(-1).to(x.dtype)
        )
        x = self.input_norm(x, mask)
        x = self.bn1(
            F.relu(self.conv1(x.transpose(1, 2)))
        )  # ECAPA's TDNN: the activation comes first
        x = F.silu(self.bn2(self.conv2(x).transpose(1, 2)))  # (B, T, C) wrapper
        x = F.relu(
            self.bn3(self.conv3(x.transpose(1, 2))) * mask.transpose(1, 2)
        )  # mask, then activation
        return self.ln(x.transpose(1, 2)) * mask


@entry
def speechbrain_padded():
    return PaddedSpeech(), (torch.randn(3, 20, 16), torch.tensor([20, 13, 7])), {}


@entry
def dit():
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=4, num_layers=2, sample_size=8
    )
    return (
        model,
        (torch.randn(2, 4, 8, 8),),
        {"timestep": torch.tensor([1, 2]), "class_labels": torch.tensor([1, 2])},
    )


@entry
def flux():
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    return (
        model,
        (torch.randn(2, 16, 4),),
        {
            "encoder_hidden_states": torch.randn(2, 8, 32),
            "pooled_projections": torch.randn(2, 32),
            "timestep": torch.rand(2),
            "img_ids": torch.zeros(16, 3),
            "txt_ids": torch.zeros(8, 3),
        },
    )


@entry
def wan_transformer():
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=32,
        ffn_dim=32,
        num_layers=2,
        rope_max_seq_len=32,
    )
    return (
        model,
        (torch.randn(2, 4, 2, 8, 8),),
        {"timestep": torch.tensor([1, 2]), "encoder_hidden_states": torch.randn(2, 8, 16)},
    )


@entry
def wan_vae():
    from diffusers import AutoencoderKLWan

    return (
        AutoencoderKLWan(base_dim=4, z_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        (torch.randn(1, 3, 5, 16, 16),),
        {},
    )


@entry
def hunyuan_vae():
    from diffusers import AutoencoderKLHunyuanVideo

    return (
        AutoencoderKLHunyuanVideo(
            latent_channels=4,
            block_out_channels=(8, 8, 8, 8),
            layers_per_block=1,
            norm_num_groups=4,
        ),
        (torch.randn(1, 3, 5, 16, 16),),
        {},
    )


@entry
def ltx_vae():
    from diffusers import AutoencoderKLLTXVideo

    model = AutoencoderKLLTXVideo(
        latent_channels=8,
        block_out_channels=(8, 8, 16, 16),
        decoder_block_out_channels=(8, 8, 16, 16),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
        patch_size=1,
        spatio_temporal_scaling=(True, True, False, False),
        decoder_spatio_temporal_scaling=(True, True, False, False),
    )
    return model, (torch.randn(1, 3, 5, 16, 16),), {}


@entry
def cogvideox_vae():
    from diffusers import AutoencoderKLCogVideoX

    return (
        AutoencoderKLCogVideoX(
            block_out_channels=(8, 8, 8, 8),
            latent_channels=4,
            layers_per_block=1,
            norm_num_groups=2,
        ),
        (torch.randn(1, 3, 9, 16, 16),),
        {},
    )


def _unet(**options):
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        **options,
    )
    return model, (torch.randn(2, 4, 16, 16), torch.tensor([1, 2]), torch.randn(2, 8, 16)), {}


@entry
def sd_unet():
    return _unet()


@entry
def sd_unet_scale_shift():
    return _unet(resnet_time_scale_shift="scale_shift")
