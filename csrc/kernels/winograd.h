// Products of 8-bit weights and many rows, on an instruction set with no 8-bit dot product.
//
// The usual way needs two multiplications for every four columns, and those limit its speed.
// Winograd's identity needs one, on int16 words:
//
//   w0 * x0 + w1 * x1 = (w0 + x1) * (w1 + x0) - w0 * w1 - x0 * x1
//
// The last two terms depend on only the weights or only the activations, so they are summed once
// and not for every product. All of it is exact, so the results are those of the other kernels.
#pragma once

#include "kernels/group_product.h"

#ifdef FW_WORD_PRODUCTS

namespace firstword::FW_ISA {

// A run of groups, with the interface of `Unpacked` in unpacked.h. Its tiles are wide and low,
// because a row needs two broadcasts for every four columns.
struct WinogradRun {
  static constexpr int kPanels = 2, kRows = 2, kGroups = 8, kLeastRows = 14;
  static constexpr int kQuads = kGroup / 4;

  Factors<Format<8, 1, false>, kPanels> factors[kGroups];
  RegWords quads[kGroups][kQuads][kPanels][kRegs];
  I32 biases[kGroups][kPanels];  // minus the sum of w0 * w1

  FW_INLINE void set(int group, int panel, const auto& quad) {
    I32 products{};
    FW_UNROLL for (int index = 0; index < kQuads; ++index) {
      const U32 centred = quad(index) ^ 0x80808080u;
      FW_EACH_REG {
        RegWords& words = quads[group][index][panel][i];
        reg_widen(centred.reg[i], words);
        products.reg[i] = reg_add_products(products.reg[i], words);
      }
    }
    biases[group][panel] = I32{} - products;
  }

  template <int kHeight>
  FW_INLINE void add(int group, const Group* x, size_t stride,
                     F32 (&sums)[kPanels][kHeight]) const {
    RegWords rows[kHeight];
    I32 dots[kPanels][kHeight];
    FW_UNROLL for (int r = 0; r < kHeight; ++r) {
      RegU codes;
      std::memcpy(&codes, x[r * stride].codes, kGroup);
      reg_widen(codes, rows[r]);
      const RegI own = spread(x[r * stride].neighbour_products);
      FW_UNROLL for (int p = 0; p < kPanels; ++p) dots[p][r] = biases[group][p] - own;
    }
    asm("" : "+m"(rows));  // A broadcast is free from memory, but not from a register.
    FW_UNROLL for (int index = 0; index < kQuads; ++index) {
      FW_UNROLL for (int p = 0; p < kPanels; ++p) {
        FW_EACH_REG {
          FW_UNROLL for (int r = 0; r < kHeight; ++r) {
            const RegWords crossed = reg_cross(quads[group][index][p][i], rows[r], index);
            dots[p][r].reg[i] = reg_add_products(dots[p][r].reg[i], crossed);
          }
        }
      }
    }
    add_dots(dots, factors[group], 0, x, stride, sums);
  }
};

}  // namespace firstword::FW_ISA

#endif
