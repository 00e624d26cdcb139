// The framing of every stored file: a magic number, a version, then checksummed records.
// docs/format.md gives the bytes.

#ifndef PARAMD_PROTO_STORAGE_RECORDS_H_
#define PARAMD_PROTO_STORAGE_RECORDS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "google/protobuf/message_lite.h"
#include "proto/base/bytes.h"
#include "proto/base/mutex.h"
#include "proto/storage/file_system.h"

namespace paramd {

// XXH3, as fast as this CPU can.
uint64_t HashBytes(Bytes bytes, uint64_t seed = 0);

// With its maps in the order of their keys, so that equal messages give equal bytes.
std::string SerializeSorted(const google::protobuf::MessageLite& message);

inline constexpr uint32_t kFormatVersion = 1;

enum class RecordKind : uint32_t {  // NOLINT(performance-enum-size): the size is part of the
                                    // format.
  kStreamHeader = 1,
  kPage = 2,
  kEnd = 3,
  kManifest = 4,
  kLedger = 5,
  kBuffered = 6,
};

// What stands before each payload.
struct RecordHeader {
  RecordKind kind = RecordKind::kEnd;
  uint32_t tensor = 0;  // Of a page: the index in the stream's header.
  uint32_t block = 0;   // Of a dense parameter's page.
  uint32_t size = 0;
  uint64_t checksum = 0;
};

// Identifies a whole file.
struct FileSum {
  uint64_t bytes = 0;
  uint64_t checksum = 0;

  bool operator==(const FileSum&) const = default;
};

// Appends a record to `batch`, leaving its checksum to RecordWriter.
void AppendRecord(RecordHeader header, Bytes payload, std::vector<std::byte>& batch);

// Removes the first record from a batch and returns its payload.
Bytes PopRecord(Bytes& batch, RecordHeader& header);

// Writes a file that appears only on Commit, whole and durable.
class RecordWriter {
 public:
  // Starts the file with `message` as its first record.
  static absl::StatusOr<RecordWriter> Create(FileSystem& fs, const Path& path, RecordKind kind,
                                             const google::protobuf::MessageLite& message);

  // Fills in the checksums of a batch from AppendRecord, and writes it.
  absl::Status Write(MutableBytes batch);
  absl::StatusOr<FileSum> Commit();

 private:
  explicit RecordWriter(std::unique_ptr<AtomicFile> file) : file_(std::move(file)) {}
  absl::Status WriteRecord(RecordKind kind, Bytes payload);

  std::unique_ptr<AtomicFile> file_;
  FileSum sum_;
};

// Reads a file's records. Several threads can share one reader, and each record goes to one of
// them. Damage of any kind is DATA_LOSS, and a newer version FAILED_PRECONDITION. Both name the
// file.
class RecordReader {
 public:
  struct Record {
    RecordHeader header;
    uint64_t offset = 0;
  };

  explicit RecordReader(const Source& source) : source_(source) {}

  // Reads the first record, which must be of `kind`, into `message`.
  absl::Status Start(RecordKind kind, google::protobuf::MessageLite& message);

  // The next page, buffered or not, or nothing at the end of the file. Each must then be read.
  absl::StatusOr<std::optional<Record>> NextPage();

  // Reads and checks a payload. `out` has the record's size.
  absl::Status Read(const Record& record, MutableBytes out) const;

  // Of the whole file, once NextPage has reached its end.
  FileSum sum() const;

  absl::Status Damaged(std::string_view how) const;

 private:
  absl::StatusOr<Record> Next() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Source& source_;
  mutable Mutex mu_;
  FileSum sum_ ABSL_GUARDED_BY(mu_);
  bool ended_ ABSL_GUARDED_BY(mu_) = false;
};

// A file of just one message.
absl::Status WriteMessageFile(FileSystem& fs, const Path& path, RecordKind kind,
                              const google::protobuf::MessageLite& message);
absl::Status ReadMessageFile(FileSystem& fs, const Path& path, RecordKind kind,
                             google::protobuf::MessageLite& message);

}  // namespace paramd

#endif  // PARAMD_PROTO_STORAGE_RECORDS_H_
