// A packed matrix as bytes. Its description is a Header, its Panels and its columns, and its data
// is the panels in order, each from the start of a cache line.
#include <cstring>

#include "matrix.h"

namespace tt {
namespace {

constexpr size_t kLine = 64;

struct Header {
  int inputs, outputs, gated, num_panels;
};

template <class T>
void put(std::string& to, const T* items, size_t count) {
  to.append(reinterpret_cast<const char*>(items), count * sizeof(T));
}

template <class T>
std::vector<T> take(std::string_view& from, size_t count) {
  require(count > 0 && count <= from.size() / sizeof(T), "a saved matrix is cut short");
  std::vector<T> items(count);
  std::memcpy(items.data(), from.data(), count * sizeof(T));
  from.remove_prefix(count * sizeof(T));
  return items;
}

}  // namespace

size_t Matrix::saved_bytes() const {
  size_t bytes = 0;
  for (const Panel& panel : panels_) bytes += round_up(panel.bytes, kLine);
  return bytes;
}

std::string Matrix::save(char* data) const {
  std::string description;
  const Header header = {inputs_, outputs_, gated_, int(panels_.size())};
  put(description, &header, 1);
  for (Panel panel : panels_) {
    std::memcpy(data, panel.data, panel.bytes);
    data += round_up(panel.bytes, kLine), panel.data = nullptr;
    put(description, &panel, 1);
  }
  put(description, columns_.data(), columns_.size());
  return description;
}

Matrix::Matrix(std::shared_ptr<Kernels> kernels, std::string_view description,
               std::shared_ptr<char> data, size_t data_bytes, const std::vector<float>& bias)
    : kernels_(std::move(kernels)), storage_{data}, bias_(bias) {
  const Header header = take<Header>(description, 1)[0];
  inputs_ = header.inputs, outputs_ = header.outputs, gated_ = header.gated;
  panels_ = take<Panel>(description, header.num_panels);
  columns_ = take<int>(description, panels_.size() / (1 + gated_) + 1);
  require(saved_bytes() == data_bytes && uintptr_t(data.get()) % kLine == 0,
          "a saved matrix does not fit its data");
  require(bias.empty() || bias.size() == size_t(outputs_) * (1 + gated_),
          "a bias does not fit its matrix");
  char* next = data.get();
  for (Panel& panel : panels_) panel.data = next, next += round_up(panel.bytes, kLine);
  count_panels();
}

}  // namespace tt
