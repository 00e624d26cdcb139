#include <string>

#include "proto/base/text.h"
#include "tests/support/matchers.h"

namespace paramd::testing {
namespace {

TEST(Text, ReadsNumbersAsPeopleTypeThem) {
  EXPECT_EQ(Must(ParseWhole(" 010 ")), 10);
  EXPECT_EQ(Must(ParseWhole("18446744073709551615")), UINT64_MAX);
  EXPECT_EQ(Must(ParseReal("+3E-4")), 3e-4);
  EXPECT_EQ(Must(ParseReal("-.5")), -0.5);
  EXPECT_EQ(Must(ParseSize("4096")), 4096);
  EXPECT_EQ(Must(ParseSize("1.5 gib")), 3 << 29);
  EXPECT_EQ(Must(ParseSize("2GB")), 2'000'000'000);
  EXPECT_EQ(Must(ParseTime("1h30m")), absl::Minutes(90));
  EXPECT_EQ(Must(ParseTime("5 Min")), absl::Minutes(5));
  EXPECT_EQ(Must(ParseTime("250ms")), absl::Milliseconds(250));
  EXPECT_TRUE(Must(ParseSwitch("Yes")));
  EXPECT_FALSE(Must(ParseSwitch("OFF")));
}

TEST(Text, RefusesWhatItCannotReadWhole) {
  for (const std::string text : {"", " ", "1,5", "1_000", "1 000", "0x10", "1.2.3", "1x", "--1",
                                 "+-1", "nan", "1\u00A0", "\u22121"}) {
    SCOPED_TRACE(text);
    EXPECT_STATUS(ParseWhole(text), Code::kInvalidArgument);
    EXPECT_STATUS(ParseReal(text), Code::kInvalidArgument);
    EXPECT_STATUS(ParseSize(text + "MiB"), Code::kInvalidArgument);
    EXPECT_STATUS(ParseTime(text + "s"), Code::kInvalidArgument);
    EXPECT_STATUS(ParseSwitch(text), Code::kInvalidArgument);
  }
  EXPECT_STATUS(ParseReal("0,001"), Code::kInvalidArgument, "comma");
  EXPECT_STATUS(ParseReal("1e999"), Code::kInvalidArgument);
  EXPECT_STATUS(ParseWhole("18446744073709551616"), Code::kInvalidArgument);
  EXPECT_STATUS(ParseWhole("-1"), Code::kInvalidArgument);
  EXPECT_STATUS(ParseWhole("7", 1, 6), Code::kInvalidArgument, "from 1 to 6");
  EXPECT_STATUS(ParseSize("9EiB"), Code::kInvalidArgument);
  EXPECT_STATUS(ParseTime("5"), Code::kInvalidArgument);
}

TEST(Text, HasOneKindOfLineEndAndNoByteOrderMark) {
  EXPECT_EQ(Must(NormalizeText("\uFEFFa\r\nb\rc\n\r\n")), "a\nb\nc\n\n");
  EXPECT_STATUS(NormalizeText(std::string("a\0b\0", 4)), Code::kInvalidArgument, "UTF-16");
}

TEST(Text, AFileThatCannotBeReadIsAnErrorAndNotEmpty) {
  EXPECT_STATUS(ReadTextFile(::testing::TempDir() + "missing"), Code::kNotFound, "missing");
  EXPECT_FALSE(ReadTextFile(::testing::TempDir()).ok());
  EXPECT_STATUS(ReadTextFile("/dev/zero", 1 << 20), Code::kInvalidArgument, "past the limit");
}

}  // namespace
}  // namespace paramd::testing
