#include "proto/storage/records.h"

#include <array>
#include <cstddef>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "proto/status_macros.h"
#include "proto/storage/hash.h"
#include "xxhash.h"

namespace paramd {
namespace {

constexpr uint32_t kMaxPageBytes = 16U << 20;
constexpr uint32_t kMaxHeaderBytes = 256U << 20;

struct Preamble {
  std::array<char, 8> magic = {'\x89', 'p', 'a', 'r', 'a', 'm', 'd', '\n'};
  uint32_t version = kFormatVersion;
  // Tells a damaged version from a newer one.
  uint32_t inverted_version = ~kFormatVersion;
};

static_assert(sizeof(Preamble) == 16 && sizeof(RecordHeader) == 24);

// Covers the offset too, so that records cannot be swapped, dropped or repeated.
uint64_t Checksum(const RecordHeader& header, uint64_t offset, Bytes payload) {
  const uint64_t seed = XXH3_64bits_withSeed(&header, offsetof(RecordHeader, checksum), offset);
  return HashBytes(payload, seed);
}

}  // namespace

uint64_t HashBytes(Bytes bytes, uint64_t seed) {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2"))
    return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
#endif
  return WideXxh3(bytes.data(), bytes.size(), seed);
}

std::string SerializeSorted(const google::protobuf::MessageLite& message) {
  std::string bytes;
  google::protobuf::io::StringOutputStream stream(&bytes);
  google::protobuf::io::CodedOutputStream coded(&stream);
  coded.SetSerializationDeterministic(true);
  message.SerializeToCodedStream(&coded);
  coded.Trim();
  return bytes;
}

void AppendRecord(RecordHeader header, Bytes payload, std::vector<std::byte>& batch) {
  header.size = payload.size();
  const Bytes head = AsBytes(absl::MakeConstSpan(&header, 1));
  batch.insert(batch.end(), head.begin(), head.end());
  batch.insert(batch.end(), payload.begin(), payload.end());
}

Bytes PopRecord(Bytes& batch, RecordHeader& header) {
  header = ReadUnaligned<RecordHeader>(batch.data());
  const Bytes payload = batch.subspan(sizeof header, header.size);
  batch.remove_prefix(sizeof header + header.size);
  return payload;
}

absl::StatusOr<RecordWriter> RecordWriter::Create(FileSystem& fs, const Path& path, RecordKind kind,
                                                  const google::protobuf::MessageLite& message) {
  const std::string payload = SerializeSorted(message);
  if (payload.size() > kMaxHeaderBytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the header of ", path.string(), " is too large"));
  }
  ASSIGN_OR_RETURN(std::unique_ptr<AtomicFile> file, AtomicFile::Create(fs, path));
  const Preamble preamble;
  RETURN_IF_ERROR(file->Append(AsBytes(absl::MakeConstSpan(&preamble, 1))));
  RecordWriter writer(std::move(file));
  writer.sum_.bytes = sizeof preamble;
  RETURN_IF_ERROR(writer.WriteRecord(kind, AsBytes(payload)));
  return writer;
}

absl::Status RecordWriter::Write(MutableBytes batch) {
  for (Bytes rest = batch; !rest.empty();) {
    const size_t start = batch.size() - rest.size();
    RecordHeader header;
    const Bytes payload = PopRecord(rest, header);
    header.checksum = Checksum(header, sum_.bytes + start, payload);
    WriteUnaligned(header, batch.data() + start);
    sum_.checksum += header.checksum;
  }
  sum_.bytes += batch.size();
  return file_->Append(batch);
}

absl::Status RecordWriter::WriteRecord(RecordKind kind, Bytes payload) {
  std::vector<std::byte> batch;
  AppendRecord({.kind = kind}, payload, batch);
  return Write(absl::MakeSpan(batch));
}

absl::StatusOr<FileSum> RecordWriter::Commit() {
  RETURN_IF_ERROR(WriteRecord(RecordKind::kEnd, {}));
  RETURN_IF_ERROR(file_->Commit());
  return sum_;
}

absl::Status RecordReader::Damaged(std::string_view how) const {
  return absl::DataLossError(absl::StrCat(source_.name(), " is damaged: ", how));
}

absl::Status RecordReader::Start(RecordKind kind, google::protobuf::MessageLite& message) {
  const MutexLock lock(mu_);
  Preamble preamble;
  if (source_.size() < sizeof preamble) return Damaged("it is cut short");
  RETURN_IF_ERROR(source_.ReadAt(0, AsMutableBytes(absl::MakeSpan(&preamble, 1))));
  if (preamble.magic != Preamble().magic || preamble.version != ~preamble.inverted_version) {
    return Damaged("it does not start as paramd's files do");
  }
  if (preamble.version != kFormatVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s has format version %d, and this paramd reads version %d; use a newer paramd",
        source_.name(), preamble.version, kFormatVersion));
  }
  sum_.bytes = sizeof preamble;
  ASSIGN_OR_RETURN(const Record record, Next());
  std::string payload(record.header.size, '\0');
  RETURN_IF_ERROR(Read(record, AsMutableBytes(payload)));
  if (record.header.kind != kind || !message.ParseFromString(payload)) {
    return Damaged("it is another kind of file");
  }
  return absl::OkStatus();
}

absl::StatusOr<RecordReader::Record> RecordReader::Next() {
  Record record{.offset = sum_.bytes};
  RecordHeader& header = record.header;
  if (source_.size() - record.offset < sizeof header) return Damaged("it is cut short");
  RETURN_IF_ERROR(source_.ReadAt(record.offset, AsMutableBytes(absl::MakeSpan(&header, 1))));
  const uint32_t limit = record.offset == sizeof(Preamble) ? kMaxHeaderBytes : kMaxPageBytes;
  if (header.size > limit || header.size > source_.size() - record.offset - sizeof header) {
    return Damaged(absl::StrCat("it ends within the record at byte ", record.offset));
  }
  sum_.bytes += sizeof header + header.size;
  sum_.checksum += header.checksum;
  return record;
}

absl::StatusOr<std::optional<RecordReader::Record>> RecordReader::NextPage() {
  const MutexLock lock(mu_);
  if (ended_) return std::nullopt;
  ASSIGN_OR_RETURN(const Record record, Next());
  if (record.header.kind == RecordKind::kPage || record.header.kind == RecordKind::kBuffered)
    return record;
  if (record.header.kind != RecordKind::kEnd || record.header.size != 0) {
    return Damaged(absl::StrCat("the record at byte ", record.offset, " is of no known kind"));
  }
  RETURN_IF_ERROR(Read(record, {}));
  if (sum_.bytes != source_.size()) return Damaged("it goes on after its last record");
  ended_ = true;
  return std::nullopt;
}

absl::Status RecordReader::Read(const Record& record, MutableBytes out) const {
  RETURN_IF_ERROR(source_.ReadAt(record.offset + sizeof record.header, out));
  if (Checksum(record.header, record.offset, out) == record.header.checksum)
    return absl::OkStatus();
  return Damaged(absl::StrCat("the record at byte ", record.offset, " fails its checksum"));
}

FileSum RecordReader::sum() const {
  const MutexLock lock(mu_);
  return sum_;
}

absl::Status WriteMessageFile(FileSystem& fs, const Path& path, RecordKind kind,
                              const google::protobuf::MessageLite& message) {
  ASSIGN_OR_RETURN(RecordWriter writer, RecordWriter::Create(fs, path, kind, message));
  return writer.Commit().status();
}

absl::Status ReadMessageFile(FileSystem& fs, const Path& path, RecordKind kind,
                             google::protobuf::MessageLite& message) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, fs.OpenToRead(path));
  RecordReader reader(*source);
  RETURN_IF_ERROR(reader.Start(kind, message));
  ASSIGN_OR_RETURN(const std::optional<RecordReader::Record> page, reader.NextPage());
  return page ? reader.Damaged("it holds more than one message") : absl::OkStatus();
}

}  // namespace paramd
