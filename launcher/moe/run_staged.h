// Runs a MoE layer on the staged mainloop.
#pragma once
#include "moe/plan.h"
#include "moe/steps.h"

namespace itfs {

inline int run_staged(Gpu& gpu, const itfs_moe_args& a, Plan& plan) {
  Layer& layer = plan.layer;
  Matmul &up = layer.up, &down = layer.down;
  const Scratch& s = layer.scratch;
  const Dtype operand = plan.staged[0].operand;
  PrepareParams prepare = sort_pairs(a, layer);
  // The tensor cores take x as it is, unless it needs another type, or the order of 4-bit weights.
  const bool as_bytes = bits_of(operand) == 8;
  const bool is_operand = as_bytes ? up.x.dtype == kFormat.dtype
                                   : up.x.dtype == operand && !up.x.fixed_scale && kFormat.bits != 4;
  if (!is_operand || up.x.smooth.data) {
    prepare.one_scale = kScalesAccums && operand == kFp16 && !has_fp16_rows(up);
    rewrite_input(prepare, up, operand, s.parts, up.k * bits_of(operand) / 8);
    up.x.scales.values.data = prepare.out_scales = as_bytes || prepare.one_scale ? s.row_scales : nullptr;
  }

  up.out_dtype = plan.staged[1].operand, up.out_stride = inner_stride(a);
  if (as_bytes) up.out_stride = padded(up.n, up.n);
  if (a.counts) up.out_group_stride = a.tokens * up.out_stride;
  down.x = {up.out, up.out_dtype, up.out_stride, up.out_group_stride};
  if (as_bytes) {
    const int pitch = scale_pitch(up.groups.rows);
    up.out_scales = s.inner_scales;
    down.x.scales = {{s.inner_scales, kFp32}, ceil_div(up.n, kScaleBlock) * pitch, 1, pitch, 0, kScaleShift};
  }

  ITFS_TRY(launch_prepare(gpu, prepare));
  ITFS_TRY(launch_staged(gpu, up, plan.staged[0]));
  ITFS_TRY(launch_staged(gpu, down, plan.staged[1]));
  return launch_combine(gpu, a, layer, s.row_of_pair);
}

}  // namespace itfs
