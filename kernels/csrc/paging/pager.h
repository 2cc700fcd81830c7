// A shard whose RAM holds only the most used experts. The others are read as they are chosen.
#pragma once

#include "paging/file.h"
#include "paging/readers.h"
#include "weights/experts.h"

namespace moeray {

// This worker's share of a stored matrix: whole rows, of which it may take some columns.
struct StoredPart {
  const File* file;  // none if its rows are not in one run, as when scales must be joined to them
  int64_t offset;
  int type, row_bytes, first_column;
  bool whole;     // it takes every column
  Matrix packed;  // without data
};

struct PagedExpert {
  StoredPart parts[3];
  Rows<float> biases;
  size_t stored_bytes;
  uint8_t* place;  // in RAM, if it has one
  bool present;    // it may have a place, and a failed read

  Expert at(const uint8_t* memory) const;
};

// It gives the results of a Shard, to the last bit. Calls take turns.
class Pager {
 public:
  struct Layer {
    std::vector<PagedExpert> experts;
    double* uses;  // of each, lately
  };

  // A run of a part's rows.
  struct Piece {
    int layer, id, part, first_row, rows;
  };

  // Writes the rows of a part that has no file, as the packers take them.
  using Join = std::function<void(const Piece&, Rows<uint8_t> out)>;

  struct Settings {
    int width;
    Activation activation;
    double half_life;  // of a use, in pairs of a token and an expert
    int wave_pairs;    // whose results may wait to be added in order
    uint8_t* spare;    // the place of an expert that is read and does not stay
  };

  struct Counters : Shard::Counters {
    std::atomic<uint64_t> hits, misses, disk_bytes;
  };

  Pager(Settings settings, std::map<int, Layer> layers, Readers& readers, Join join);

  // Its places have been filled. Until then, calls throw Unavailable.
  void open() { open_ = true; }

  void compute(Cpu& cpu, int layer, const Routed& inputs, Rows<float> out);

  const Counters& counters() const { return counters_; }

  // The pager's turn, in which it reads those of `ids` that are missing.
  class Fetch {
   public:
    Fetch(Pager& pager, int layer, std::span<const int32_t> ids);

    const std::vector<int32_t>& missing() const { return missing_; }
    // Missing ones must be asked for in order, and each lasts until the next.
    Expert bring(Cpu& cpu, int id);

   private:
    friend Pager;

    const uint8_t* read(const Piece& piece, std::span<uint8_t> buffer) const;

    Pager& pager_;
    Layer& layer_;
    std::lock_guard<std::mutex> turn_;
    std::vector<int32_t> missing_;
    std::vector<Piece> pieces_;
    size_t taken_ = 0;
    std::optional<Readers::Reading> reading_;
  };

 private:
  Layer& layer_at(int layer);
  void follow(Layer& layer, std::span<const Queue> queues, std::vector<int32_t> missing) const;
  void add_wave(Cpu& cpu, Fetch& fetch, std::span<Queue> queues, std::span<const int32_t> ids,
                Rows<float> x, Rows<float> out);

  Settings settings_;
  std::map<int, Layer> layers_;
  Readers& readers_;
  Join join_;
  std::atomic<bool> open_ = false;
  std::mutex mutex_;
  Scratch results_;
  Counters counters_;
};

}  // namespace moeray
