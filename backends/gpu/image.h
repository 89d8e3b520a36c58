// Embeds a file, such as compiled kernels or their source, in the library.
#pragma once

// Defines `extern "C" const char symbol[]` as the bytes of a file, followed by a zero.
#define HEADRACE_EMBED(symbol, path)  \
  asm(".pushsection .rodata\n"        \
      ".balign 4096\n"                \
      ".globl " #symbol               \
      "\n"                            \
      ".hidden " #symbol "\n" #symbol \
      ":\n"                           \
      ".incbin \"" path               \
      "\"\n"                          \
      ".byte 0\n"                     \
      ".popsection")
