/* Runs the kernels for a test that cannot load them, because they are for another processor.
 *
 * Each request is four 64-bit numbers (kernel, number, size of an operand, size of the result) and then two
 * operands. Everything is put one byte off its alignment.
 */
#include "arithmetic.h"
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    arithmetic_init(false);
    for (uint64_t request[4]; fread(request, sizeof request, 1, stdin);) {
        size_t operand = request[2], result = request[3];
        size_t count = (operand < result ? operand : result) / number_size(request[1]);
        size_t second = request[0] == KERNEL_divide ? sizeof(double) : operand;
        char *block = malloc(1 + operand + second + result), *in = block + 1, *out = in + operand + second;
        if (fread(in, 1, operand + second, stdin) != operand + second) return 1;
        compute(request[0], request[1], in, in + operand, out, count);
        fwrite(out, 1, result, stdout);
        fflush(stdout);
        free(block);
    }
    return 0;
}
